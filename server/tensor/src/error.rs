//! The one error type that crosses crates. Each frontend maps its kinds to statuses once.

use std::fmt::{self, Display};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure, with a message that names the cause and what would work.
///
/// The message reads `SUBJECT: CAUSE; ADVICE`, with any number of subjects. It is for people. Code
/// that must tell errors apart looks at the [kind](Self::kind), the [code](Self::code) and the
/// [field](Self::field), and never at the text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug, PartialEq, Eq)]
struct Details {
    kind: ErrorKind,
    code: Option<ErrorCode>,
    field: Option<String>,
    message: String,
    /// The length of each subject in front of the cause, with its separator. The outermost is last.
    subject_lengths: Vec<usize>,
    /// The length of the advice behind the cause, with its separator.
    advice_length: usize,
}

/// The class of an error, which decides its HTTP or gRPC status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The caller's input is wrong, and will be wrong again.
    Invalid,
    NotFound,
    AlreadyExists,
    /// The input is well formed but needs a feature that is missing or switched off.
    Unsupported,
    /// The same call may work later, or on another server.
    Unavailable,
    Cancelled,
    Internal,
}

/// Names a particular failure that some code, ours or a client's, handles apart from the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorCode {
    /// A prompt and its answer, or a text to embed, would not fit in the model's context.
    ContextLengthExceeded,
    /// A request has a well-formed option that we do not implement.
    UnsupportedParameter,
    ModelNotFound,
    InvalidApiKey,
    PermissionDenied,
    /// A request continues a sequence that this server does not have. A gateway tries another worker.
    SequenceNotOpen,
}

impl ErrorCode {
    const NAMES: [(Self, &str); 6] = [
        (Self::ContextLengthExceeded, "context_length_exceeded"),
        (Self::UnsupportedParameter, "unsupported_parameter"),
        (Self::ModelNotFound, "model_not_found"),
        (Self::InvalidApiKey, "invalid_api_key"),
        (Self::PermissionDenied, "permission_denied"),
        (Self::SequenceNotOpen, "sequence_not_open"),
    ];

    /// Returns the code's name on the wire, which is OpenAI's where OpenAI has one.
    pub fn name(self) -> &'static str {
        let entry = Self::NAMES.iter().find(|(code, _)| *code == self);
        entry.expect("every code is listed").1
    }

    pub fn from_name(name: &str) -> Option<Self> {
        Self::NAMES.iter().find(|(_, known)| *known == name).map(|(code, _)| *code)
    }
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self::from_string(kind, message.into())
    }

    /// This is not generic, so that the many places that make an error share one copy of it.
    #[cold]
    fn from_string(kind: ErrorKind, message: String) -> Self {
        Self(Box::new(Details {
            kind,
            code: None,
            field: None,
            message,
            subject_lengths: Vec::new(),
            advice_length: 0,
        }))
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    /// Makes the error for a wrong field of a request. `path` is the field's place in the request,
    /// such as `messages[2].role`, and `problem` completes a sentence that begins with it.
    pub fn invalid_field(path: &str, problem: impl Display) -> Self {
        Self::invalid(format!("{} {problem}", Quoted(path))).with_field(path)
    }

    pub fn not_found(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::NotFound, message)
    }

    pub fn unsupported(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unsupported, message)
    }

    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unavailable, message)
    }

    pub fn internal(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Internal, message)
    }

    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    pub fn code(&self) -> Option<ErrorCode> {
        self.0.code
    }

    /// Returns the path of the request's field that is at fault, if one is.
    pub fn field(&self) -> Option<&str> {
        self.0.field.as_deref()
    }

    /// Returns the whole message: its subjects, its cause and its advice.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// Returns what went wrong, without what [`Self::context`] and [`Self::with_advice`] have added.
    pub fn cause(&self) -> &str {
        let start = self.0.subject_lengths.iter().sum();
        let end = self.0.message.len() - self.0.advice_length;
        &self.0.message[start..end]
    }

    pub fn with_code(mut self, code: ErrorCode) -> Self {
        self.0.code = Some(code);
        self
    }

    /// Records the field that is at fault. The message stays as it is.
    pub fn with_field(mut self, path: &str) -> Self {
        self.0.field = Some(path.to_owned());
        self
    }

    /// Forgets the field, for an error that goes to someone who did not write that request.
    pub fn without_field(mut self) -> Self {
        self.0.field = None;
        self
    }

    /// Adds what the reader can do about the error to the end of its message.
    pub fn with_advice(mut self, advice: impl Display) -> Self {
        let advice = format!("; {advice}");
        self.0.advice_length += advice.len();
        self.0.message += &advice;
        self
    }

    /// Puts what the error is about in front of its message.
    pub fn context(mut self, subject: impl Display) -> Self {
        let subject = format!("{subject}: ");
        self.0.subject_lengths.push(subject.len());
        self.0.message.insert_str(0, &subject);
        self
    }

    /// Undoes the last call of [`Self::context`], if there was one.
    pub fn without_outer_context(mut self) -> Self {
        let length = self.0.subject_lengths.pop().unwrap_or(0);
        self.0.message.drain(..length);
        self
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl std::error::Error for Error {}

/// A caller's text in quotes, cut short and with control characters escaped, so that it can
/// neither bloat a message nor forge a line of the log.
pub struct Quoted<'a>(pub &'a str);

impl Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MAX_CHARACTERS: usize = 200;
        let mut characters = self.0.chars();
        f.write_str("'")?;
        for character in characters.by_ref().take(MAX_CHARACTERS) {
            if character.is_control() {
                write!(f, "{}", character.escape_default())?;
            } else {
                write!(f, "{character}")?;
            }
        }
        f.write_str(if characters.next().is_some() { "...'" } else { "'" })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_parts_of_a_message_stay_apart_whatever_they_hold() {
        let error = Error::invalid_field("a: b", "is odd; very")
            .context("input 'x; y'")
            .with_advice("try: this")
            .with_code(ErrorCode::UnsupportedParameter)
            .context("model 'é'");
        assert_eq!(error.message(), "model 'é': input 'x; y': 'a: b' is odd; very; try: this");
        assert_eq!(error.cause(), "'a: b' is odd; very");
        assert_eq!(error.field(), Some("a: b"));
        assert_eq!(error.code(), Some(ErrorCode::UnsupportedParameter));

        let inner = error.without_outer_context();
        assert_eq!(inner.message(), "input 'x; y': 'a: b' is odd; very; try: this");
        assert_eq!(inner.cause(), "'a: b' is odd; very");
    }

    #[test]
    fn a_code_is_found_by_its_name() {
        for (code, _) in ErrorCode::NAMES {
            assert_eq!(ErrorCode::from_name(code.name()), Some(code));
        }
        assert_eq!(ErrorCode::from_name(""), None);
    }
}
