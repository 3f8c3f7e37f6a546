-- Each era once, where it began.
CREATE VIEW recorder.era_opening AS
SELECT * EXCEPT (loaded_ts, retracted) FROM recorder.era FINAL WHERE continuation = 0;

-- Each datagram with the era that was open when it arrived; zeros if there was none.
CREATE VIEW recorder.datagram_in_era AS
SELECT d.*, e.anchor_ts AS era_anchor_ts, e.anchor_seq AS era_anchor_seq,
    e.reset_count AS era_reset_count, e.anchor_certain AS anchor_certain
FROM (SELECT * FROM recorder.datagram) AS d
ASOF LEFT JOIN recorder.era_opening AS e
    ON d.site = e.site AND d.recorder = e.recorder AND d.feed = e.feed
    AND d.source_addr = e.source_addr AND d.channel_id = e.channel_id AND d.dst_port = e.dst_port
    AND d.reset_count = e.reset_count AND d.recv_ts >= e.anchor_ts;

-- Eras numbered over all history.
CREATE VIEW recorder.era_ranked AS
SELECT site, recorder, feed, source_addr, channel_id, dst_port, anchor_ts, anchor_seq, reset_count,
    segment_seq, anchor_certain, object_key,
    dense_rank() OVER (
        PARTITION BY site, recorder, feed, source_addr, channel_id, dst_port ORDER BY anchor_ts
    ) AS era_index
FROM recorder.era_opening;

-- Whether the recorder dropped anything during each object.
CREATE VIEW recorder.segment_overflow AS
SELECT site, recorder, env, feed, source_addr, channel_id, dst_port, segment_seq, start_ts, end_ts,
    first_seq, last_seq, drop_scope, capture_drop_total,
    toNullable(capture_drop_total) AS capture_drop_delta,
    toNullable(capture_drop_total = 0) AS overflow_free
FROM recorder.segment_coverage FINAL;

-- A row for each missing number, the first 1,048,576 of a gap at most. No other view needs it.
CREATE VIEW recorder.gap_missing_seq AS
SELECT site, recorder, env, feed, port_role, group_addr, source_addr, channel_id, dst_port,
    era_anchor_ts, anchor_certain, missing_from, missing_to, missing_count, before_ts, after_ts,
    unexplained_count, verdict, missing_count <= 1048576 AS expansion_complete,
    missing_from + arrayJoin(range(least(missing_count, 1048576))) AS sequence_number
FROM recorder.sequence_gap FINAL;

-- Who recorded each instance on each day.
CREATE VIEW recorder.instance_vantage_day AS
SELECT source_addr, channel_id, dst_port, toYYYYMMDD(start_ts) AS day,
    arraySort(groupUniqArray((toString(site), toString(recorder)))) AS vantages
FROM recorder.segment_coverage FINAL
GROUP BY source_addr, channel_id, dst_port, day;
