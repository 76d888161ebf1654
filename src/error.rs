use std::fmt::Display;
use std::path::Path;

/// Why an operation could not be carried out. A provider that is caught cheating yields a verdict, never an error.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A file, request or argument is malformed.
    #[error("{}", brief(.0))]
    Invalid(String),
    /// The input is well formed, but uses the named feature, which cannot be verified.
    #[error("not supported: {}", brief(.0))]
    Unsupported(String),
    /// The trace ring has no room now, or an archive cannot be reached.
    #[error("{0}")]
    Busy(String),
    /// No such receipt, or its window has passed.
    #[error("{0}")]
    NotFound(String),
    /// The system or the engine failed.
    #[error("{0}")]
    Failed(String),
}

/// The result of an operation of this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// The HTTP status that stands for it.
    pub fn status(&self) -> u16 {
        match self {
            Self::Invalid(_) | Self::Unsupported(_) => 400,
            Self::NotFound(_) => 404,
            Self::Failed(_) => 500,
            Self::Busy(_) => 503,
        }
    }

    /// The body of an HTTP error, as OpenAI's clients read it.
    pub fn to_body(&self) -> Vec<u8> {
        let kind = match self {
            Self::Invalid(_) | Self::Unsupported(_) => "invalid_request_error",
            Self::NotFound(_) => "not_found_error",
            Self::Failed(_) => "server_error",
            Self::Busy(_) => "unavailable_error",
        };
        serde_json::json!({"error": {"code": self.status(), "message": self.to_string(), "type": kind}})
            .to_string()
            .into()
    }

    /// Adapts an I/O error so that it names its file.
    pub(crate) fn io(path: &Path) -> impl Fn(std::io::Error) -> Self {
        move |error| Self::Failed(format!("{}: {error}", path.display()))
    }
}

/// A message of about a thousand bytes at most. One that quotes its input at length loses its middle.
pub(crate) fn brief(message: impl Display) -> String {
    let text = message.to_string();
    if text.len() <= 1000 {
        return text;
    }
    format!("{}…{}", &text[..text.floor_char_boundary(700)], &text[text.ceil_char_boundary(text.len() - 297)..])
}

/// What a file is, if it is of a kind that people name by mistake or that a failed download leaves.
pub(crate) fn kind_of_file(bytes: &[u8]) -> Option<&'static str> {
    Some(match bytes {
        [] => "empty",
        [b'G', b'G', b'U', b'F', ..] => "a GGUF model",
        [b'C', b'L', b'L', b'M', ..] => "a key, a bundle or a part of one",
        [_, _, _, _, 0, 0, 0, 0, b'{', b'"', ..] => "a safetensors file",
        [b'P', b'K', 3, 4, ..] => "a zip archive or a PyTorch checkpoint",
        [b'<', ..] => "a web page",
        [b'{', ..] => "JSON",
        _ if bytes.starts_with(b"version https://git-lfs") => "a Git LFS pointer",
        _ => return None,
    })
}

/// Returns [`Error::Invalid`] with a formatted message unless a condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {{
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::Invalid(format!($($message)+)));
        }
    }};
}

/// Returns [`Error::Unsupported`], naming a feature.
macro_rules! refuse {
    ($($feature:tt)+) => {
        return Err($crate::Error::Unsupported(format!($($feature)+)))
    };
}

pub(crate) use {refuse, require};
