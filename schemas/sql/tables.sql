CREATE DATABASE IF NOT EXISTS `recorder`;

CREATE TABLE IF NOT EXISTS `recorder`.instrument (
    site LowCardinality(String),
    recorder LowCardinality(String),
    env LowCardinality(String),
    feed LowCardinality(String),
    port_role LowCardinality(String),
    source_addr IPv4,
    channel_id UInt8,
    dst_port UInt16,
    source_id UInt16,
    instrument_id UInt32,
    from_sequence UInt64,
    reset_count UInt8,
    symbol String,
    price_exp Int8,
    qty_exp Int8,
    contract_value UInt64,
    first_seen_ts DateTime64(9),
    last_seen_ts DateTime64(9),
    manifest_seq Nullable(UInt16),
    declared_count Nullable(UInt32),
    object_key String,
    derivation LowCardinality(String) DEFAULT 'archive',
    group_addr IPv4
)
ENGINE = ReplacingMergeTree(last_seen_ts)
PARTITION BY toYYYYMMDD(first_seen_ts)
ORDER BY (channel_id, instrument_id, from_sequence, source_addr, dst_port, site, recorder, feed, group_addr, first_seen_ts);

CREATE TABLE IF NOT EXISTS `recorder`.event (
    recv_ts DateTime64(9) CODEC(Delta, ZSTD),
    send_ts DateTime64(9) CODEC(Delta, ZSTD),
    upstream_ts Nullable(DateTime64(9)),
    send_recv_ms Float64 MATERIALIZED (toUnixTimestamp64Nano(recv_ts) - toUnixTimestamp64Nano(send_ts)) / 1e6,
    recv_ts_kind LowCardinality(String),
    site LowCardinality(String),
    recorder LowCardinality(String),
    env LowCardinality(String),
    feed LowCardinality(String),
    port_role LowCardinality(String),
    source_addr IPv4,
    channel_id UInt8,
    dst_port UInt16,
    sequence_number UInt64 CODEC(Delta, ZSTD),
    reset_count UInt8,
    segment_seq UInt64,
    message_index UInt8,
    source_id UInt16,
    instrument_id UInt32,
    symbol LowCardinality(String),
    price_exp Nullable(Int8),
    qty_exp Nullable(Int8),
    per_instrument_seq Nullable(UInt32),
    message_type LowCardinality(String),
    side_raw Nullable(UInt8),
    action_raw Nullable(UInt8),
    reason_raw Nullable(UInt8),
    flags_raw Nullable(UInt8),
    price_raw Nullable(Int64),
    qty_raw Nullable(UInt64),
    order_count Nullable(UInt16),
    level_index Nullable(UInt16),
    bid_px_raw Nullable(Int64),
    bid_qty_raw Nullable(UInt64),
    bid_source_count Nullable(UInt16),
    ask_px_raw Nullable(Int64),
    ask_qty_raw Nullable(UInt64),
    ask_source_count Nullable(UInt16),
    trade_id Nullable(UInt64),
    cumulative_volume Nullable(UInt64),
    snapshot_id Nullable(UInt32),
    anchor_seq Nullable(UInt64),
    total_levels Nullable(UInt32),
    levels_seen Nullable(UInt32),
    depth_bound Nullable(UInt32),
    book_levels_after UInt32,
    status_after LowCardinality(String),
    object_key String,
    object_sha256 String,
    derivation LowCardinality(String) DEFAULT 'archive',
    datagram_index UInt64,
    group_addr IPv4,
    undefined UInt8,
    venue_update_id Nullable(UInt32),
    order_id Nullable(UInt64),
    client_order_id String,
    account String,
    action_tag Nullable(UInt64),
    trigger_px_raw Nullable(Int64),
    method_raw Nullable(UInt8),
    window_ms Nullable(UInt32),
    due_ts Nullable(DateTime64(9)),
    mark_px_raw Nullable(Int64),
    oracle_px_raw Nullable(Int64),
    prev_day_px_raw Nullable(Int64),
    open_interest_raw Nullable(UInt64),
    day_notional_raw Nullable(UInt64),
    funding_raw Nullable(Int64),
    predicted_funding_raw Nullable(Int64),
    premium_raw Nullable(Int64),
    funding_interval_hours Nullable(UInt8),
    strike_exp Nullable(Int8),
    lower_bound_raw Nullable(Int64),
    upper_bound_raw Nullable(Int64)
)
ENGINE = ReplacingMergeTree()
PARTITION BY toYYYYMMDD(recv_ts)
ORDER BY (channel_id, instrument_id, sequence_number, message_index, source_addr, dst_port, site, recorder, recv_ts, feed, group_addr)
TTL toDateTime(recv_ts) + toIntervalDay(2);

CREATE TABLE IF NOT EXISTS `recorder`.book_top (
    recv_ts DateTime64(9) CODEC(Delta, ZSTD),
    send_ts DateTime64(9) CODEC(Delta, ZSTD),
    site LowCardinality(String),
    recorder LowCardinality(String),
    env LowCardinality(String),
    feed LowCardinality(String),
    observation LowCardinality(String),
    source_addr IPv4,
    channel_id UInt8,
    dst_port UInt16,
    source_id UInt16,
    instrument_id UInt32,
    symbol LowCardinality(String),
    sequence_number UInt64 CODEC(Delta, ZSTD),
    message_index UInt8,
    reset_count UInt8,
    segment_seq UInt64,
    bid_px_raw Nullable(Int64),
    bid_qty_raw Nullable(UInt64),
    bid_source_count Nullable(UInt16),
    ask_px_raw Nullable(Int64),
    ask_qty_raw Nullable(UInt64),
    ask_source_count Nullable(UInt16),
    price_exp Nullable(Int8),
    qty_exp Nullable(Int8),
    state_key UInt64,
    book_key UInt64,
    from_anchor UInt8,
    book_certain UInt8,
    uncertain_since Nullable(UInt64),
    uncertain_reason LowCardinality(String),
    object_key String,
    derivation LowCardinality(String) DEFAULT 'archive',
    group_addr IPv4,
    undefined UInt8,
    change_index UInt32,
    certainty_only UInt8
)
ENGINE = ReplacingMergeTree()
PARTITION BY toYYYYMMDD(recv_ts)
ORDER BY (channel_id, instrument_id, recv_ts, sequence_number, message_index, observation, feed, source_addr, group_addr, dst_port, change_index)
TTL toDateTime(recv_ts) + toIntervalDay(30);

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
    shared_counter UInt8,
    waypoints Array(Tuple(UInt64, UInt64)),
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
    host_evidence LowCardinality(String),
    spare_overruns Nullable(UInt64),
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

CREATE TABLE IF NOT EXISTS `recorder`.listening (
    site LowCardinality(String),
    recorder LowCardinality(String),
    env LowCardinality(String),
    feed LowCardinality(String),
    state LowCardinality(String),
    from_ts DateTime64(9),
    to_ts DateTime64(9),
    ports Array(Tuple(String, IPv4, UInt16)),
    object_key String,
    derivation LowCardinality(String) DEFAULT 'archive',
    loaded_ts DateTime64(9) DEFAULT now64(9),
    retracted UInt8 DEFAULT 0
)
ENGINE = ReplacingMergeTree(loaded_ts, retracted)
PARTITION BY toYYYYMMDD(to_ts)
ORDER BY (site, recorder, feed, to_ts, from_ts, state);

CREATE TABLE IF NOT EXISTS `recorder`.conformance_finding (
    run_ts DateTime64(9),
    rule_id LowCardinality(String),
    severity LowCardinality(String) DEFAULT '',
    rule_set_version LowCardinality(String),
    site LowCardinality(String),
    recorder LowCardinality(String),
    env LowCardinality(String),
    feed LowCardinality(String),
    group_addr IPv4,
    port_role LowCardinality(String),
    source_addr IPv4,
    channel_id UInt8,
    dst_port UInt16,
    window_start DateTime64(9),
    window_end DateTime64(9),
    verdict LowCardinality(String),
    detail String,
    object_key String,
    derivation LowCardinality(String) DEFAULT 'archive',
    first_seq UInt64,
    last_seq UInt64,
    pass_count UInt64,
    violation_count UInt64,
    unverifiable_count UInt64,
    na_count UInt64
)
ENGINE = ReplacingMergeTree(run_ts)
PARTITION BY toYYYYMMDD(window_start)
ORDER BY (rule_id, source_addr, channel_id, dst_port, window_start, site, recorder, rule_set_version, group_addr);

CREATE TABLE IF NOT EXISTS `recorder`.conformance_judged (
    run_ts DateTime64(9),
    rule_set_version LowCardinality(String),
    site LowCardinality(String),
    recorder LowCardinality(String),
    env LowCardinality(String),
    feed LowCardinality(String),
    group_addr IPv4,
    source_addr IPv4,
    channel_id UInt8,
    dst_port UInt16,
    window_start DateTime64(9),
    window_end DateTime64(9),
    object_key String,
    derivation LowCardinality(String) DEFAULT 'archive',
    pass UInt32,
    violation UInt32,
    unverifiable UInt32,
    na UInt32,
    violation_must UInt32,
    violation_should UInt32,
    violation_info UInt32,
    refused UInt32
)
ENGINE = ReplacingMergeTree(run_ts)
PARTITION BY toYYYYMMDD(window_start)
ORDER BY (feed, group_addr, source_addr, channel_id, dst_port, window_start, object_key, site, recorder, rule_set_version);

CREATE TABLE IF NOT EXISTS `recorder`.venue_book_top (
    recv_ts DateTime64(9) CODEC(Delta, ZSTD),
    observation LowCardinality(String),
    env LowCardinality(String),
    feed LowCardinality(String),
    connection LowCardinality(String),
    upstream_sid Nullable(UInt64),
    upstream_seq Nullable(UInt64),
    symbol LowCardinality(String),
    price_exp Int8,
    qty_exp Int8,
    bid_px_raw Nullable(Int64),
    bid_qty_raw Nullable(UInt64),
    bid_source_count Nullable(UInt16),
    ask_px_raw Nullable(Int64),
    ask_qty_raw Nullable(UInt64),
    ask_source_count Nullable(UInt16),
    book_key UInt64,
    message_index UInt64,
    change_index UInt64,
    object_key String,
    object_sha256 String,
    segment_seq UInt64,
    run_ts DateTime64(9)
)
ENGINE = ReplacingMergeTree(run_ts)
PARTITION BY toYYYYMMDD(recv_ts)
ORDER BY (observation, feed, symbol, recv_ts, object_key, message_index, change_index)
TTL toDateTime(recv_ts) + toIntervalDay(30);

CREATE TABLE IF NOT EXISTS `recorder`.venue_object (
    recv_ts_start DateTime64(9),
    recv_ts_end DateTime64(9),
    observation LowCardinality(String),
    env LowCardinality(String),
    feed LowCardinality(String),
    object_key String,
    object_sha256 String,
    format_version UInt16,
    connections Array(LowCardinality(String)),
    message_count UInt64,
    refused_count UInt64,
    refusals Array(Tuple(String, UInt64)),
    event_count UInt64,
    unpriced_count UInt64,
    unknown_instrument_count UInt64,
    desync_count UInt64,
    unattributed_count UInt64,
    book_top_count UInt64,
    instrument_count UInt32,
    segment_seq UInt64,
    run_ts DateTime64(9),
    unanchored_count UInt64,
    continuation UInt8,
    lost_count UInt64,
    ignored_key_count UInt64
)
ENGINE = ReplacingMergeTree(run_ts)
PARTITION BY toYYYYMMDD(recv_ts_start)
ORDER BY (observation, feed, object_key, object_sha256);
