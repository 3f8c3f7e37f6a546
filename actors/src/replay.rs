//! Sends recorded datagrams on time.
