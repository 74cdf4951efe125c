//! The messages of a transfer.

use stoker_model::transfer::{self as model, Reply, Request};

use crate::transfer_reply::Reply as WireReply;
use crate::transfer_request::Request as WireRequest;
use crate::{JournalQuery, NewFile, TransferReply, TransferRequest};

same_fields!(model::NewFile, NewFile, [path, name, mode]);
same_fields!(model::JournalQuery, JournalQuery, [units, since, cursor, follow]);

impl TransferRequest {
    pub(super) fn of(id: u64, request: Request) -> Self {
        let request = match request {
            Request::OpenFile(path) => WireRequest::OpenFile(path),
            Request::CreateFile(file) => WireRequest::CreateFile(file.into()),
            Request::OpenJournal(query) => WireRequest::OpenJournal(query.into()),
            Request::Read => WireRequest::Read(true),
            Request::Write(data) => WireRequest::Write(data),
            Request::Finish(digest) => WireRequest::Finish(digest),
            Request::Close => WireRequest::Close(true),
        };
        Self { id, request: Some(request) }
    }

    pub(super) fn into_model(self) -> Option<Request> {
        Some(match self.request? {
            WireRequest::OpenFile(path) => Request::OpenFile(path),
            WireRequest::CreateFile(file) => Request::CreateFile(file.into()),
            WireRequest::OpenJournal(query) => Request::OpenJournal(query.into()),
            WireRequest::Read(_) => Request::Read,
            WireRequest::Write(data) => Request::Write(data),
            WireRequest::Finish(digest) => Request::Finish(digest),
            WireRequest::Close(_) => Request::Close,
        })
    }
}

impl TransferReply {
    pub(super) fn of(id: u64, reply: Reply) -> Self {
        let reply = match reply {
            Reply::Ready(mode) => WireReply::Ready(mode),
            Reply::Data(data) => WireReply::Data(data),
            Reply::End(digest) => WireReply::End(digest),
            Reply::Failed(cause) => WireReply::Failed(cause),
        };
        Self { id, reply: Some(reply) }
    }

    pub(super) fn into_model(self) -> Option<Reply> {
        Some(match self.reply? {
            WireReply::Ready(mode) => Reply::Ready(mode),
            WireReply::Data(data) => Reply::Data(data),
            WireReply::End(digest) => Reply::End(digest),
            WireReply::Failed(cause) => Reply::Failed(cause),
        })
    }
}
