CREATE DATABASE IF NOT EXISTS `recorder`;

CREATE TABLE IF NOT EXISTS `recorder`.datagram (
    recv_ts DateTime64(9) CODEC(Delta, ZSTD),
    send_ts DateTime64(9) CODEC(Delta, ZSTD),
    send_recv_ms Float64 MATERIALIZED (toUnixTimestamp64Nano(recv_ts) - toUnixTimestamp64Nano(send_ts)) / 1e6,
    recv_ts_kind LowCardinality(String),
    source_addr IPv4,
    channel_id UInt8,
    dst_port UInt16,
    feed LowCardinality(String),
    port_role LowCardinality(String),
    group_addr IPv4,
    sequence_number UInt64 CODEC(Delta, ZSTD),
    reset_count UInt8,
    segment_seq UInt64,
    payload_len UInt16,
    wire_payload_len UInt32,
    drop_delta UInt32,
    site LowCardinality(String),
    recorder LowCardinality(String),
    env LowCardinality(String),
    drop_scope LowCardinality(String),
    object_key String,
    object_sha256 String,
    derivation LowCardinality(String) DEFAULT 'archive',
    copy_index UInt16
)
ENGINE = ReplacingMergeTree()
PARTITION BY toYYYYMMDD(recv_ts)
ORDER BY (source_addr, channel_id, dst_port, sequence_number, site, recv_ts, recorder, feed, group_addr, reset_count, copy_index)
TTL toDateTime(recv_ts) + toIntervalDay(2);

CREATE TABLE IF NOT EXISTS `recorder`.era (
    site LowCardinality(String),
    recorder LowCardinality(String),
    feed LowCardinality(String),
    source_addr IPv4,
    channel_id UInt8,
    dst_port UInt16,
    anchor_ts DateTime64(9),
    anchor_seq UInt64,
    reset_count UInt8,
    segment_seq UInt64,
    anchor_certain UInt8,
    continuation UInt8,
    object_key String,
    object_sha256 String,
    derivation LowCardinality(String) DEFAULT 'archive',
    group_addr IPv4,
    loaded_ts DateTime64(9) DEFAULT now64(9),
    retracted UInt8 DEFAULT 0
)
ENGINE = ReplacingMergeTree(loaded_ts, retracted)
PARTITION BY toYYYYMMDD(anchor_ts)
ORDER BY (site, recorder, source_addr, channel_id, dst_port, anchor_ts, feed, group_addr, reset_count);

CREATE TABLE IF NOT EXISTS `recorder`.sequence_run (
    site LowCardinality(String),
    recorder LowCardinality(String),
    feed LowCardinality(String),
    group_addr IPv4,
    source_addr IPv4,
    channel_id UInt8,
    dst_port UInt16,
    reset_count UInt8,
    first_seq UInt64,
    last_seq UInt64,
    first_ts DateTime64(9),
    last_ts DateTime64(9),
    first_send_ts DateTime64(9),
    last_send_ts DateTime64(9),
    object_key String,
    derivation LowCardinality(String) DEFAULT 'archive',
    loaded_ts DateTime64(9) DEFAULT now64(9),
    retracted UInt8 DEFAULT 0
)
ENGINE = ReplacingMergeTree(loaded_ts, retracted)
PARTITION BY toYYYYMMDD(first_ts)
ORDER BY (source_addr, channel_id, dst_port, first_ts, first_seq, last_seq, site, recorder, feed, group_addr, reset_count);

CREATE TABLE IF NOT EXISTS `recorder`.sequence_gap (
    site LowCardinality(String),
    recorder LowCardinality(String),
    env LowCardinality(String),
    feed LowCardinality(String),
    port_role LowCardinality(String),
    group_addr IPv4,
    source_addr IPv4,
    channel_id UInt8,
    dst_port UInt16,
    reset_count UInt8,
    era_index UInt32,
    era_anchor_ts DateTime64(9),
    anchor_certain UInt8,
    missing_from UInt64,
    missing_to UInt64,
    missing_count UInt64,
    reference_seqs UInt64,
    before_ts DateTime64(9),
    after_ts DateTime64(9),
    sent_from_ts Nullable(DateTime64(9)),
    sent_to_ts Nullable(DateTime64(9)),
    admitted_recorder UInt64,
    admitted_scope LowCardinality(String),
    unexplained_count Nullable(UInt64),
    interface_drops Nullable(UInt64),
    seen_elsewhere Nullable(UInt8),
    on_redundant_path Nullable(UInt8),
    verdict LowCardinality(String),
    object_key String,
    derivation LowCardinality(String) DEFAULT 'archive',
    reason LowCardinality(String),
    clean UInt8,
    before_send_ts DateTime64(9),
    after_send_ts DateTime64(9),
    shared_counter UInt8,
    loaded_ts DateTime64(9) DEFAULT now64(9),
    retracted UInt8 DEFAULT 0
)
ENGINE = ReplacingMergeTree(loaded_ts, retracted)
PARTITION BY toYYYYMMDD(before_ts)
ORDER BY (source_addr, channel_id, dst_port, before_ts, missing_from, site, recorder, feed, group_addr, reset_count);

CREATE TABLE IF NOT EXISTS `recorder`.segment_coverage (
    site LowCardinality(String),
    recorder LowCardinality(String),
    env LowCardinality(String),
    feed LowCardinality(String),
    source_addr IPv4,
    channel_id UInt8,
    dst_port UInt16,
    segment_seq UInt64,
    start_ts DateTime64(9),
    end_ts DateTime64(9),
    first_seq UInt64,
    last_seq UInt64,
    datagram_count UInt64,
    reset_counts_seen Array(UInt8),
    capture_drop_total UInt64,
    interface_drop_total UInt64,
    drop_scope LowCardinality(String),
    roles_joined Array(Tuple(String, IPv4, UInt16)),
    object_key String,
    object_sha256 String,
    derivation LowCardinality(String) DEFAULT 'archive',
    build_version String,
    build_commit String,
    config_hash String,
    group_addr IPv4,
    duplicate_count UInt64,
    reordered_count UInt64,
    late_count UInt64,
    shared_counter UInt8,
    untracked_count UInt64,
    loaded_ts DateTime64(9) DEFAULT now64(9),
    retracted UInt8 DEFAULT 0
)
ENGINE = ReplacingMergeTree(loaded_ts, retracted)
PARTITION BY toYYYYMMDD(start_ts)
ORDER BY (source_addr, channel_id, dst_port, segment_seq, site, recorder, start_ts, feed, group_addr);
