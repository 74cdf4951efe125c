//! The streams between one node and the controller.

use std::collections::VecDeque;

use stoker_model::protocol::{FromNode, ToNode};

/// As on TCP, messages come in order, however late. One that is dropped takes all that follow with it, and each end
/// finds that out in its own time.
#[derive(Default)]
pub struct Stream {
    pub up: VecDeque<FromNode>,
    pub down: VecDeque<ToNode>,
    /// Nothing more gets into it.
    pub broken: bool,
    /// Each end takes it for the node's current stream.
    pub at_agent: bool,
    pub at_controller: bool,
}

impl Stream {
    pub fn send_up(&mut self, messages: impl IntoIterator<Item = FromNode>) {
        self.up.extend(messages.into_iter().filter(|_| !self.broken));
    }

    pub fn send_down(&mut self, message: ToNode) {
        self.down.extend((!self.broken).then_some(message));
    }

    /// Keeps so many messages in each direction.
    pub fn drop_after(&mut self, up: usize, down: usize) {
        self.up.truncate(up);
        self.down.truncate(down);
        self.broken = true;
    }

    pub fn is_over(&self) -> bool {
        self.broken && !self.at_agent && !self.at_controller && self.up.is_empty()
    }
}
