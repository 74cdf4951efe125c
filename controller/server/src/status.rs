//! Turns each kind of failure into the gRPC status that callers get.

use stoker_engine::{Error, StreamEnd};
use stoker_model::names::{Labels, check_label};
use stoker_scheduler::Refusal;
use stoker_store::{StoreError, describe};
use tonic::{Code, Status};

pub fn refused(refusal: Refusal) -> Status {
    let code = match refusal {
        Refusal::Invalid(_) => Code::InvalidArgument,
        Refusal::Unknown(_) => Code::NotFound,
        Refusal::Denied(_) => Code::PermissionDenied,
        Refusal::NotNow(_) | Refusal::Unrehearsed(_) => Code::FailedPrecondition,
        Refusal::Soon(_) => Code::Unavailable,
    };
    Status::new(code, refusal.to_string())
}

pub fn invalid(cause: impl std::fmt::Display) -> Status {
    Status::invalid_argument(cause.to_string())
}

pub fn check_labels(labels: &Labels) -> Result<(), Status> {
    labels.iter().try_for_each(|(key, value)| check_label(key, value)).map_err(invalid)
}

/// For a failure of the controller itself. It is logged too.
pub fn internal(error: impl Into<anyhow::Error>) -> Status {
    let status = of_store(&error.into());
    tracing::error!("{}", status.message());
    status
}

fn of_store(error: &anyhow::Error) -> Status {
    let code = match StoreError::of(error) {
        Some(StoreError::Full) => Code::ResourceExhausted,
        Some(StoreError::Damaged | StoreError::WrongContent) => Code::DataLoss,
        Some(StoreError::Unreachable | StoreError::Deposed | StoreError::Newer) => Code::Unavailable,
        None => Code::Aborted,
    };
    Status::new(code, describe(error))
}

pub fn of_engine(error: Error) -> Status {
    match error {
        Error::Refused(refusal) => refused(refusal),
        Error::NotStored(cause) => of_store(&cause),
        Error::MayBeStored(_) | Error::Stopped => Status::unavailable(error.to_string()),
    }
}

pub fn of_stream_end(end: StreamEnd) -> Status {
    match end {
        StreamEnd::Replaced => Status::aborted(end.to_string()),
        StreamEnd::Removed => Status::permission_denied(end.to_string()),
        StreamEnd::Recovered => Status::unavailable(end.to_string()),
        StreamEnd::Failed(cause) => cause.downcast().unwrap_or_else(internal),
    }
}

pub fn stopping() -> Status {
    Status::unavailable("the controller is stopping")
}
