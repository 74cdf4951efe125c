//! A *transfer* moves a file or a journal over a node's stream, in pieces.
//!
//! The controller asks for each piece, and the node answers every request but [`Request::Close`], in order. So neither
//! side holds more than [`WINDOW`] pieces, and an operator who reads slowly holds up nothing else on the stream.

/// The most bytes in one piece.
pub const PIECE: usize = 256 << 10;

/// How many requests of a transfer may be unanswered.
pub const WINDOW: usize = 8;

/// The first request opens something, and is answered with [`Reply::Ready`].
#[derive(Clone, PartialEq)]
pub enum Request {
    OpenFile(String),
    CreateFile(NewFile),
    OpenJournal(JournalQuery),
    /// Answered with [`Reply::Data`] or [`Reply::End`].
    Read,
    /// Answered with [`Reply::Ready`].
    Write(Vec<u8>),
    /// Puts the new file in place if it has this digest. Answered with [`Reply::End`].
    Finish(String),
    /// Ends the transfer at once. A new file that is not finished is dropped.
    Close,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NewFile {
    pub path: String,
    /// The file's name, if `path` is a folder.
    pub name: String,
    /// A file that exists keeps its own.
    pub mode: u32,
}

/// What is read is one JSON object on each line, as `journalctl` prints them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct JournalQuery {
    pub units: Vec<String>,
    /// In milliseconds since the Unix epoch. Without it or a cursor, the last lines are read.
    pub since: Option<i64>,
    /// Reading starts after this entry, unless it is empty.
    pub cursor: String,
    pub follow: bool,
}

#[derive(Clone, PartialEq)]
pub enum Reply {
    /// With the mode of a file that is read.
    Ready(u32),
    Data(Vec<u8>),
    /// With the SHA-256 of all that was read or written.
    End(String),
    /// The transfer is over.
    Failed(String),
}

impl std::fmt::Debug for Request {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Request").finish_non_exhaustive()
    }
}

impl std::fmt::Debug for Reply {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Reply").finish_non_exhaustive()
    }
}
