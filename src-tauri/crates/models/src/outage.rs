//! Failures during a step that are not MLX's: a disk or another Mac has gone away. They travel as
//! MLX's exceptions, under a tag, as MLX's own do.

use mlx_rs::error::Exception;

const TAG: &str = "[outage] ";

/// `cause` is a sentence without its full stop.
pub(crate) fn outage(cause: impl std::fmt::Display) -> Exception {
    Exception::custom(format!("{TAG}{cause}"))
}

pub fn outage_cause(exception: &Exception) -> Option<&str> {
    exception.what().strip_prefix(TAG)
}
