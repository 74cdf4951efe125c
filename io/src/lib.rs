//! The input and output that both programs need, and that is not particular to deploying.

pub mod copy;
pub mod dial;
pub mod draft;
pub mod durable;
pub mod http;
pub mod proxy;
