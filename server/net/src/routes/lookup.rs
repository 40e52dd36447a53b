//! Finds the row of the route table for an HTTP request, or the reason why it has none.

use std::{iter, sync::LazyLock};

use despina_tensor::{Error, Quoted};
use hyper::Method;

use super::{
    http::{Frontend, HttpRoute, INFER_ROUTE, ROUTES, RouteEndpoint},
    pattern::{PathParams, PathPattern, PathSpace, expand_brackets, percent_decode},
    rules,
};
use crate::access::AccessRule;

/// Every spelling of every route's path, in the order of the table.
static PATTERNS: LazyLock<Vec<(PathPattern, &HttpRoute)>> = LazyLock::new(|| {
    let mut patterns = Vec::new();
    for route in ROUTES {
        let paths = iter::once(&route.path).chain(route.aliases);
        for path in paths.flat_map(|path| expand_brackets(path)) {
            patterns.push((PathPattern::parse(&path), route));
        }
    }
    patterns
});

/// What the route table says about one request.
pub struct RouteLookup<'a> {
    /// The frontend that answers. An error for the request takes this frontend's form.
    pub frontend: Frontend,
    /// The rule that the caller must meet, even to be told that there is no such route.
    pub access: &'static AccessRule,
    pub is_logged: bool,
    pub endpoint: Result<RouteEndpoint, RouteMiss>,
    pub params: PathParams<'a>,
}

/// The reason why no route takes a request.
pub enum RouteMiss {
    UnknownPath(Error),
    /// The path takes other methods, which are listed as in the header `Allow`.
    WrongMethod {
        allowed: String,
    },
}

/// Looks up a request. An inference request whose path is spelt plainly costs no search of the
/// table and no allocation.
pub fn find<'a>(method: &Method, path: &'a str) -> RouteLookup<'a> {
    if method == Method::POST
        && let Some(params) = plain_inference_params(path)
    {
        return RouteLookup::of(INFER_ROUTE, params);
    }
    search(routed_method(method), path)
}

/// Returns the method that a request is routed by. HEAD is routed as GET, and hyper then leaves out
/// the response's body.
pub fn routed_method(method: &Method) -> &str {
    if method == Method::HEAD { "GET" } else { method.as_str() }
}

/// Returns the parameters of a path that matches [`INFER_ROUTE`] with nothing to decode first.
fn plain_inference_params(path: &str) -> Option<PathParams<'_>> {
    let is_plain = |segment: &str| {
        !segment.is_empty() && !segment.bytes().any(|byte| byte == b'/' || byte == b'%')
    };
    let model = path.strip_prefix("/v2/models/")?.strip_suffix("/infer")?;
    if is_plain(model) {
        return Some(PathParams { name: model.into(), version: "".into() });
    }
    let (name, rest) = model.split_once('/')?;
    let version = rest.strip_prefix("versions/")?;
    (is_plain(name) && is_plain(version))
        .then(|| PathParams { name: name.into(), version: version.into() })
}

fn search<'a>(method: &str, path: &'a str) -> RouteLookup<'a> {
    let space = PathSpace::of(path);
    let segments = space.segments(path);
    let matching = || PATTERNS.iter().filter(|(pattern, _)| pattern.matches(space, &segments));
    if let Some((pattern, route)) = matching().find(|(_, route)| route.method == method) {
        return RouteLookup::of(route, pattern.params(&segments));
    }
    let Some((_, first_route)) = matching().next() else {
        return RouteLookup::of_unknown_path(space, method, path);
    };
    let mut methods: Vec<&str> = matching().map(|(_, route)| route.method).collect();
    methods.sort_unstable();
    methods.dedup();
    let miss = RouteMiss::WrongMethod { allowed: methods.join(", ") };
    RouteLookup { endpoint: Err(miss), ..RouteLookup::of(first_route, PathParams::default()) }
}

impl<'a> RouteLookup<'a> {
    fn of(route: &'static HttpRoute, params: PathParams<'a>) -> Self {
        Self {
            frontend: route.endpoint.frontend(),
            access: &route.access,
            is_logged: route.is_logged,
            endpoint: Ok(route.endpoint),
            params,
        }
    }

    fn of_unknown_path(space: PathSpace, method: &str, path: &str) -> Self {
        let unknown = |path: &str, advice: &str| {
            let error = Error::not_found(format!("there is no route {}", Quoted(path)));
            RouteMiss::UnknownPath(error.with_advice(advice))
        };
        let (frontend, miss) = match space {
            PathSpace::V2 => {
                (Frontend::V2, unknown(path, "inference is POST /v2/models/NAME/infer"))
            }
            PathSpace::OpenAi => {
                let advice = "OpenAI's are /v1/models, /v1/chat/completions, /v1/completions, \
                    /v1/responses, /v1/embeddings and /v1/rerank";
                (Frontend::OpenAi, unknown(&percent_decode(path), advice))
            }
            // The whole console is read-only, so it refuses another method whatever the path is.
            PathSpace::Console if method != "GET" => {
                (Frontend::Console, RouteMiss::WrongMethod { allowed: "GET".to_owned() })
            }
            PathSpace::Console => (Frontend::Console, unknown(path, "the page is /ui")),
        };
        // A probe or a page that polls a wrong path should not fill the log either.
        let is_polled = path.starts_with("/v2/health/") || path.starts_with("/ui/");
        Self {
            frontend,
            access: &rules::UNKNOWN_PATH,
            is_logged: !is_polled,
            endpoint: Err(miss),
            params: PathParams::default(),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::ptr;

    use super::*;

    #[test]
    fn no_row_hides_another() {
        for route in ROUTES {
            let paths = iter::once(&route.path).chain(route.aliases);
            for path in paths.flat_map(|path| expand_brackets(path)) {
                let method = route.method.parse().unwrap();
                assert!(ptr::eq(find(&method, &path).access, &route.access), "{method} {path}");
            }
        }
    }

    #[test]
    fn the_fast_path_agrees_with_the_table() {
        let models =
            ["m", "stats", "m/versions/2", "m/versions", "m/versions/2/3", "a%2Fb", "m/", ""];
        for model in models {
            let path = format!("/v2/models/{model}/infer");
            let found = find(&Method::POST, &path);
            let searched = search("POST", &path);
            assert!(ptr::eq(found.access, searched.access), "{path}");
            assert_eq!(found.params, searched.params, "{path}");
        }
        assert!(plain_inference_params("/v2/models/m/versions/2/infer").is_some());
    }

    #[test]
    fn each_space_has_its_own_spellings() {
        for (path, frontend, name) in [
            ("//v2/models//a%2Fb/ready/", Frontend::V2, Some("a/b")),
            ("/v2/models/a/b", Frontend::V2, None),
            ("/api/v1/models/a/b%20c/", Frontend::OpenAi, Some("a/b c")),
            ("/api/models", Frontend::OpenAi, Some("")),
            ("/v1/v1/models", Frontend::OpenAi, None),
            ("/models", Frontend::V2, None),
            ("/ui/page.js", Frontend::Console, Some("")),
            ("/ui//page.js", Frontend::Console, None),
        ] {
            let found = find(&Method::HEAD, path);
            assert_eq!(found.frontend, frontend, "{path}");
            assert_eq!(found.endpoint.is_ok().then_some(&*found.params.name), name, "{path}");
        }
    }

    #[test]
    fn a_wrong_method_is_told_the_methods_of_its_path() {
        for (path, expected) in [("/v2/logging", "GET, POST"), ("/v2/models/stats", "GET")] {
            let Err(RouteMiss::WrongMethod { allowed }) = find(&Method::PUT, path).endpoint else {
                panic!("PUT {path} was not refused for its method");
            };
            assert_eq!(allowed, expected);
        }
    }
}
