//! Bounded, lossy queues between actors. A sender waits only if it asks to, and may block.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::executor;

pub fn mailbox<T>(capacity: usize) -> (Mailbox<T>, Inbox<T>) {
    let (sender, receiver) = flume::bounded(capacity);
    (Mailbox { sender, drops: Arc::default() }, Inbox(receiver))
}

/// The sending end.
pub struct Mailbox<T> {
    sender: flume::Sender<T>,
    drops: Arc<AtomicU64>,
}

impl<T> Mailbox<T> {
    /// Queues `message`, or counts a drop and hands it back.
    pub fn offer(&self, message: T) -> Result<(), T> {
        self.sender.try_send(message).map_err(|refused| {
            self.drops.fetch_add(1, Ordering::Relaxed);
            refused.into_inner()
        })
    }

    /// Offers a message whose loss costs only time.
    pub fn hint(&self, message: T) {
        let _ = self.offer(message);
    }

    /// Blocks until there is room. It hands `message` back only if the inbox is gone.
    pub fn send_blocking(&self, message: T) -> Result<(), T> {
        assert!(!executor::is_on_core(), "an actor on a core must not block");
        self.sender.send(message).map_err(flume::SendError::into_inner)
    }

    pub fn is_empty(&self) -> bool {
        self.sender.is_empty()
    }

    pub fn drops(&self) -> u64 {
        self.drops.load(Ordering::Relaxed)
    }
}

impl<T> Clone for Mailbox<T> {
    fn clone(&self) -> Self {
        Self { sender: self.sender.clone(), drops: self.drops.clone() }
    }
}

/// The receiving end. Clones share one queue, and each message reaches one of them.
pub struct Inbox<T>(flume::Receiver<T>);

impl<T> Inbox<T> {
    pub fn try_next(&self) -> Option<T> {
        self.0.try_recv().ok()
    }

    /// Waits for a message, for ever once every sender is gone.
    pub async fn next(&self) -> T {
        match self.0.recv_async().await {
            Ok(message) => message,
            Err(flume::RecvError::Disconnected) => std::future::pending().await,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Blocks for a message; `None` once every sender is gone.
    pub fn next_blocking(&self) -> Option<T> {
        self.0.recv().ok()
    }
}

impl<T> Clone for Inbox<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_mailbox_refuses_and_counts_the_newest() {
        let (mailbox, inbox) = mailbox(2);
        let offers: Vec<_> = (0..4).map(|n| mailbox.offer(n)).collect();
        assert_eq!((offers, mailbox.drops()), (vec![Ok(()), Ok(()), Err(2), Err(3)], 2));
        assert_eq!([(); 3].map(|()| inbox.try_next()), [Some(0), Some(1), None]);
    }
}
