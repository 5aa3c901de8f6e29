//! The error type, which failed arrays carry and evaluation returns.

use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use ferrofuse_ir::BackendError;

use crate::graph::Node;

/// A result whose error is ferrofuse's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong and, for an op, where it was called and with what. It is cheap to clone.
///
/// ```
/// use ferrofuse::{Array, DType, ErrorKind};
///
/// let x = Array::zeros(&[2, 3], DType::F32);
/// let error = x.matmul(&x).exp().check().unwrap_err();
/// assert_eq!((error.kind(), error.op()), (ErrorKind::Shape, Some("matmul")));
/// assert_eq!(error.location().unwrap().line(), line!() - 2);
/// ```
#[derive(Clone)]
pub struct Error(Arc<Details>);

/// The kinds of [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Shapes that do not fit each other or the op.
    Shape,
    /// An axis or an index that the array does not have.
    Index,
    /// An element type that the op or the device does not take.
    DType,
    /// An argument outside its valid range.
    Value,
    /// An array too large to describe.
    Size,
    /// A device that is missing or has failed, or arrays on different devices.
    Device,
    /// Not enough memory. The device still works.
    OutOfMemory,
    /// Something that cannot be done under a transform, such as reading a value inside `compile`.
    Transform,
    /// A file that could not be read or written.
    Io,
    /// A file whose contents are not valid.
    Format,
}

struct Details {
    kind: ErrorKind,
    message: String,
    call: Option<Call>,
}

struct Call {
    op: &'static str,
    operands: String,
    location: &'static Location<'static>,
    /// A node id that was taken when it failed, which orders the failure among the nodes.
    node_id: u64,
}

/// Returns an error of the given [`ErrorKind`] with a formatted message.
macro_rules! bail {
    ($kind:ident, $($message:tt)+) => {
        return Err($crate::Error::formatted($crate::ErrorKind::$kind, format_args!($($message)+)))
    };
}

/// Returns an error of the given [`ErrorKind`] unless a condition holds.
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            $crate::error::bail!($($error)+);
        }
    };
}

pub(crate) use {bail, ensure};

impl Error {
    /// An error for [`Array::failed`](crate::Array::failed), so that ops built on ferrofuse can fail as its own do.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Error {
        Error::with_message(kind, message.into())
    }

    /// What `bail!` calls. It is out of line, since there are hundreds of calls.
    #[cold]
    #[inline(never)]
    pub(crate) fn formatted(kind: ErrorKind, message: fmt::Arguments) -> Error {
        Error::with_message(kind, fmt::format(message))
    }

    #[inline(never)]
    fn with_message(kind: ErrorKind, message: String) -> Error {
        Error(Arc::new(Details { kind, message, call: None }))
    }

    /// Whether an op failed with this before the node with this id was made.
    pub(crate) fn predates(&self, node_id: u64) -> bool {
        self.0.call.as_ref().is_some_and(|call| call.node_id < node_id)
    }

    /// The same error as that of a call to `op`. It replaces any inner call, which the caller never made.
    pub(crate) fn in_call(&self, op: &'static str, operands: String, location: &'static Location<'static>) -> Error {
        let call = Some(Call { op, operands, location, node_id: Node::next_id() });
        Error(Arc::new(Details { kind: self.0.kind, message: self.0.message.clone(), call }))
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The cause, without the op and its location.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// The op that failed, if one did.
    pub fn op(&self) -> Option<&'static str> {
        self.0.call.as_ref().map(|call| call.op)
    }

    /// Where that op was called.
    pub fn location(&self) -> Option<&'static Location<'static>> {
        self.0.call.as_ref().map(|call| call.location)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(Call { op, operands, location, .. }) = &self.0.call {
            write!(f, "{op}({operands}) at {location}: ")?;
        }
        f.write_str(&self.0.message)
    }
}

/// Reads as the message does, since this is what `main` and `unwrap` print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} error: {self}", self.0.kind)
    }
}

impl std::error::Error for Error {}

/// A back end's failure, as [`ErrorKind::OutOfMemory`] or [`ErrorKind::Device`].
impl From<BackendError> for Error {
    fn from(error: BackendError) -> Error {
        let kind = match error {
            BackendError::OutOfMemory(_) => ErrorKind::OutOfMemory,
            _ => ErrorKind::Device,
        };
        Error::new(kind, error.to_string())
    }
}
