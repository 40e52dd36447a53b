//! Splits paths into segments, and matches them against the patterns of the route table.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;
use smallvec::SmallVec;

/// This is more segments than any pattern has, and bounds the work that a long path causes.
const MAX_SEGMENTS: usize = 8;
/// A path that begins with one of these segments is in [`PathSpace::OpenAi`].
const OPENAI_FIRST_SEGMENTS: [&str; 5] = ["v1", "api", "apply-template", "tokenize", "detokenize"];

pub type PathSegments<'a> = SmallVec<[Cow<'a, str>; MAX_SEGMENTS]>;

/// A part of the HTTP port's paths, which has its own rules for how a path may be spelt.
#[derive(Clone, Copy, PartialEq)]
pub enum PathSpace {
    /// `/v2`, and every path that is in no other space. Doubled and trailing slashes do not count.
    /// Each segment is percent-decoded by itself, so `%2F` stays within its segment.
    V2,
    /// `/v1`, `/api` and the routes for text. The path is percent-decoded as a whole. Slashes at
    /// its ends do not count, and nor do the prefixes `/api` and `/v1`.
    OpenAi,
    /// `/ui` and `/openapi.json`. A path must be spelt exactly.
    Console,
}

impl PathSpace {
    pub fn of(path: &str) -> Self {
        let first_segment = path.trim_start_matches('/').split('/').next().unwrap_or_default();
        if OPENAI_FIRST_SEGMENTS.contains(&first_segment) {
            Self::OpenAi
        } else if matches!(path, "/ui" | "/openapi.json") || path.starts_with("/ui/") {
            Self::Console
        } else {
            Self::V2
        }
    }

    /// Returns the decoded segments of a path that count in this space.
    pub fn segments(self, path: &str) -> PathSegments<'_> {
        match self {
            Self::V2 => {
                let segments = path.split('/').filter(|segment| !segment.is_empty());
                segments.take(MAX_SEGMENTS).map(percent_decode).collect()
            }
            Self::OpenAi => match percent_decode(path) {
                Cow::Borrowed(path) => openai_segments(path).map(Cow::Borrowed).collect(),
                Cow::Owned(path) => {
                    openai_segments(&path).map(|segment| segment.to_owned().into()).collect()
                }
            },
            Self::Console => path.splitn(MAX_SEGMENTS, '/').map(Cow::Borrowed).collect(),
        }
    }
}

pub fn percent_decode(text: &str) -> Cow<'_, str> {
    percent_decode_str(text).decode_utf8_lossy()
}

fn openai_segments(path: &str) -> impl Iterator<Item = &str> {
    let path = path.trim_matches('/');
    let path = path.strip_prefix("api/").unwrap_or(path);
    let path = path.strip_prefix("v1/").unwrap_or(path);
    path.trim_start_matches('/').splitn(MAX_SEGMENTS, '/')
}

/// Returns the paths that a pattern stands for: itself, or else one without its part in brackets
/// and one with it.
pub fn expand_brackets(pattern: &str) -> Vec<String> {
    match pattern.split(['[', ']']).collect::<Vec<_>>()[..] {
        [before, optional, after] => {
            vec![format!("{before}{after}"), format!("{before}{optional}{after}")]
        }
        _ => vec![pattern.to_owned()],
    }
}

/// What a path says besides which route it is for. A value that the path lacks is empty.
#[derive(Debug, Default, PartialEq)]
pub struct PathParams<'a> {
    /// The name of a model or of a region.
    pub name: Cow<'a, str>,
    pub version: Cow<'a, str>,
}

/// A path from the route table that has no brackets, ready to be matched.
pub struct PathPattern {
    space: PathSpace,
    segments: Vec<SegmentPattern>,
}

#[derive(PartialEq)]
enum SegmentPattern {
    Literal(String),
    Name,
    /// A name that takes up the rest of the path, slashes included.
    TrailingName,
    Version,
}

impl PathPattern {
    pub fn parse(pattern: &str) -> Self {
        let space = PathSpace::of(pattern);
        let parse_segment = |segment: Cow<'_, str>| match &*segment {
            "{model}" | "{region}" => SegmentPattern::Name,
            "{*model}" => SegmentPattern::TrailingName,
            "{version}" => SegmentPattern::Version,
            literal => {
                assert!(!literal.contains(['{', '[']), "the route {pattern} is not a pattern");
                SegmentPattern::Literal(literal.to_owned())
            }
        };
        Self { space, segments: space.segments(pattern).into_iter().map(parse_segment).collect() }
    }

    pub fn matches(&self, space: PathSpace, segments: &[Cow<'_, str>]) -> bool {
        let has_right_length = if self.segments.last() == Some(&SegmentPattern::TrailingName) {
            segments.len() >= self.segments.len()
        } else {
            segments.len() == self.segments.len()
        };
        let is_match = |(pattern, segment): (&SegmentPattern, &Cow<'_, str>)| match pattern {
            SegmentPattern::Literal(literal) => literal == segment,
            _ => true,
        };
        space == self.space && has_right_length && self.segments.iter().zip(segments).all(is_match)
    }

    /// Takes the parameters from the segments of a path that [matches](Self::matches).
    pub fn params<'a>(&self, segments: &[Cow<'a, str>]) -> PathParams<'a> {
        let mut params = PathParams::default();
        for (index, pattern) in self.segments.iter().enumerate() {
            match pattern {
                SegmentPattern::Literal(_) => {}
                SegmentPattern::Name => params.name = segments[index].clone(),
                SegmentPattern::TrailingName => params.name = segments[index..].join("/").into(),
                SegmentPattern::Version => params.version = segments[index].clone(),
            }
        }
        params
    }
}
