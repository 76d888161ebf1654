use std::path::Path;

/// Why an operation could not be carried out. A provider that is caught cheating yields a verdict, never an error.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A file, request or argument is malformed.
    #[error("{0}")]
    Invalid(String),
    /// The input is well formed, but uses the named feature, which cannot be verified.
    #[error("not supported: {0}")]
    Unsupported(String),
    /// The trace ring has no room now.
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
    /// Adapts an I/O error so that it names its file.
    pub(crate) fn io(path: &Path) -> impl Fn(std::io::Error) -> Self {
        move |error| Self::Failed(format!("{}: {error}", path.display()))
    }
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
