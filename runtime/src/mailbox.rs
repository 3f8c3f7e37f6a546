//! Bounded, lossy queues between actors. There is no blocking send, so no sender ever waits.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use crate::Stop;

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

    /// Waits for a message, until `timeout` passes or `stop` is requested.
    pub fn next_within(&self, timeout: Duration, stop: &Stop) -> Option<T> {
        let either =
            flume::Selector::new().recv(&self.0, Result::ok).recv(stop.channel(), |_| None);
        either.wait_timeout(timeout).ok().flatten()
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

    #[test]
    fn a_stop_ends_the_wait_for_a_message() {
        let (_mailbox, inbox) = mailbox::<u8>(1);
        let stop = Stop::new().unwrap();
        stop.request();
        assert_eq!(inbox.next_within(Duration::from_secs(3600), &stop), None);
    }
}
