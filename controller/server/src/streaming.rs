//! Answers a call with a stream that a task of its own fills.

use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

pub type Stream<T> = ReceiverStream<Result<T, Status>>;

pub struct Out<T>(mpsc::Sender<Result<T, Status>>);

impl<T> Out<T> {
    pub async fn send(&self, item: T) -> Result<(), Status> {
        self.0.send(Ok(item)).await.map_err(|_| Status::cancelled("the client has gone"))
    }
}

/// Streams what `produce` sends, and its error if it fails. It is dropped when the client goes.
pub fn stream<T: Send + 'static, F: Future<Output = Result<(), Status>> + Send + 'static>(
    produce: impl FnOnce(Out<T>) -> F,
) -> Stream<T> {
    stream_ahead(4, produce)
}

/// As [`stream`], with room for so many messages that the client has yet to take.
pub fn stream_ahead<T: Send + 'static, F: Future<Output = Result<(), Status>> + Send + 'static>(
    room: usize,
    produce: impl FnOnce(Out<T>) -> F,
) -> Stream<T> {
    let (sender, receiver) = mpsc::channel(room);
    let producing = produce(Out(sender.clone()));
    tokio::spawn(async move {
        tokio::select! {
            () = sender.closed() => {}
            produced = producing => if let Err(status) = produced {
                drop(sender.send(Err(status)).await);
            },
        }
    });
    ReceiverStream::new(receiver)
}
