-- For each stream on a feed's line, which is recorded as `feed@line`: the group, source and port of
-- those that carry its numbers on the other lines, each with a 1. Several publishers each have numbers
-- of their own, so a source that is on both lines pairs only with itself.
CREATE VIEW recorder.other_lines AS
SELECT own.1 AS line_group, own.2 AS line_source, channel_id AS line_channel, own.3 AS line_port,
    arrayDistinct(arrayFlatten(groupArray(arrayMap(it -> (it.1, it.2, it.3, 1), arrayFilter(
        it -> (it.1, it.3) != (own.1, own.3)
            AND (it.2 = own.2 OR NOT (has(streams, (it.1, own.2, it.3)) OR has(streams, (own.1, it.2, own.3)))),
        streams))))) AS others
FROM (
    SELECT channel_id, groupUniqArray((group_addr, source_addr, dst_port)) AS streams
    FROM recorder.segment_coverage FINAL
    WHERE position(feed, '@') > 0
    GROUP BY env, splitByChar('@', toString(feed))[1], channel_id,
        arrayFirst(joined -> joined.3 = dst_port, roles_joined).1
)
ARRAY JOIN streams AS own
GROUP BY line_group, line_source, line_channel, line_port;

-- What each vantage's `listening` rows say of each group and port. It listened from `from_ns` to
-- `to_ns`, and `spans` holds each row's state and times.
CREATE VIEW recorder.listening_port AS
SELECT site, recorder, group_addr, dst_port, min(l.env) AS env, min(l.feed) AS feed, min(role) AS port_role,
    minIf(span.2, span.1 = 'listening') AS from_ns, maxIf(span.3, span.1 = 'listening') AS to_ns,
    groupArrayIf(span, span.1 != 'listening') AS spans
FROM (
    SELECT site, recorder, env, feed, port.1 AS role, port.2 AS group_addr, port.3 AS dst_port,
        (toString(state), toInt128(toUnixTimestamp64Nano(from_ts)), toInt128(toUnixTimestamp64Nano(max(to_ts)))) AS span
    FROM recorder.listening FINAL
    ARRAY JOIN ports AS port
    GROUP BY site, recorder, env, feed, port, state, from_ts
) AS l
GROUP BY site, recorder, group_addr, dst_port
HAVING countIf(span.1 = 'listening') > 0;

-- Each run and each gap by its two ends. An end is its send time, its receive time, the Reset Count
-- and the latency. `points` holds the numbers whose send times are known.
CREATE VIEW recorder.sequence_stretch AS
SELECT site, recorder, feed, group_addr, source_addr, channel_id, dst_port, shared_counter, reset_count,
    is_run, first_seq, last_seq, points,
    (arrayMin(it -> it.2, points), least(recv[1], recv[2]), reset_count, recv[1] - points[1].2) AS first_end,
    (arrayMax(it -> it.2, points), greatest(recv[1], recv[2]), reset_count, recv[2] - points[2].2) AS last_end
FROM (
    SELECT site, recorder, feed, group_addr, source_addr, channel_id, dst_port, shared_counter, reset_count,
        1 AS is_run, first_seq, last_seq,
        arrayConcat([(first_seq, toInt128(toUnixTimestamp64Nano(first_send_ts))), (last_seq, toInt128(toUnixTimestamp64Nano(last_send_ts)))],
            arrayMap(it -> (it.1, toInt128(it.2)), waypoints)) AS points,
        [toInt128(toUnixTimestamp64Nano(first_ts)), toInt128(toUnixTimestamp64Nano(last_ts))] AS recv
    FROM recorder.sequence_run FINAL
    UNION ALL
    SELECT site, recorder, feed, group_addr, source_addr, channel_id, dst_port, shared_counter, reset_count,
        0, missing_from, missing_to,
        [(missing_from, toInt128(toUnixTimestamp64Nano(before_send_ts))), (missing_to, toInt128(toUnixTimestamp64Nano(after_send_ts)))],
        [toInt128(toUnixTimestamp64Nano(before_ts)), toInt128(toUnixTimestamp64Nano(after_ts))]
    FROM recorder.sequence_gap FINAL
);

-- Each stretch of send time in which a listening vantage heard nothing of a counter. `before` and
-- `after` are the ends of what it heard on either side, each with the nearest number.
CREATE VIEW recorder.sequence_silence AS
WITH
    counters AS (
        SELECT DISTINCT group_addr, source_addr, channel_id, dst_port, shared_counter FROM recorder.sequence_run
    ),
    -- If either vantage takes the ports to share a counter, what was heard on any of them counts.
    heard AS (
        SELECT site, recorder, group_addr, source_addr, channel_id, dst_port, shared_counter,
            arraySort(groupArray((first, lowest))) AS starts, arraySort(groupArray((last, highest))) AS ends
        FROM (
            SELECT site, recorder, group_addr, source_addr, channel_id, dst_port, shared_counter,
                min(first_end) AS first, max(last_end) AS last, min(first_seq) AS lowest, max(last_seq) AS highest
            FROM (
                SELECT *, sum(is_apart) OVER (
                    PARTITION BY site, recorder, group_addr, source_addr, channel_id, dst_port, shared_counter
                    ORDER BY first_end) AS stretch
                FROM (
                    SELECT *, first_end.1 > max(last_end.1) OVER (
                        PARTITION BY site, recorder, group_addr, source_addr, channel_id, dst_port, shared_counter
                        ORDER BY first_end ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS is_apart
                    FROM (
                        SELECT s.site AS site, s.recorder AS recorder, s.group_addr AS group_addr,
                            s.source_addr AS source_addr, s.channel_id AS channel_id, c.dst_port AS dst_port,
                            c.shared_counter AS shared_counter, s.first_end AS first_end, s.last_end AS last_end,
                            s.first_seq AS first_seq, s.last_seq AS last_seq
                        FROM recorder.sequence_stretch AS s
                        INNER JOIN counters AS c
                            ON s.group_addr = c.group_addr AND s.source_addr = c.source_addr AND s.channel_id = c.channel_id
                        WHERE c.shared_counter = 1 OR s.shared_counter = 1 OR s.dst_port = c.dst_port
                    )
                )
            )
            GROUP BY site, recorder, group_addr, source_addr, channel_id, dst_port, shared_counter, stretch
        )
        GROUP BY site, recorder, group_addr, source_addr, channel_id, dst_port, shared_counter
    )
SELECT site, recorder, env, group_addr, source_addr, channel_id, dst_port, shared_counter, from_ns, to_ns, began_with_join,
    nth, nth > 0 AS has_before, nth < length(starts) AS has_after,
    ends[nth].1 AS before, ends[nth].2 AS highest, starts[nth + 1].1 AS after, starts[nth + 1].2 AS lowest
FROM (
    SELECT l.site AS site, l.recorder AS recorder, l.env AS env, l.group_addr AS group_addr, c.source_addr AS source_addr,
        c.channel_id AS channel_id, l.dst_port AS dst_port, c.shared_counter AS shared_counter,
        l.from_ns AS from_ns, l.to_ns AS to_ns,
        arrayExists(it -> it.1 = 'joining' AND it.2 <= l.from_ns, l.spans) AS began_with_join,
        h.starts AS starts, h.ends AS ends
    FROM recorder.listening_port AS l
    INNER JOIN counters AS c ON l.group_addr = c.group_addr AND l.dst_port = c.dst_port
    LEFT JOIN heard AS h
        ON l.site = h.site AND l.recorder = h.recorder AND l.group_addr = h.group_addr AND c.source_addr = h.source_addr
        AND c.channel_id = h.channel_id AND l.dst_port = h.dst_port AND c.shared_counter = h.shared_counter
)
ARRAY JOIN range(length(starts) + 1) AS nth;

-- The numbers that other vantages hold from each silence, with their final verdicts.
-- `dz-recorder report` applies the same rule to files.
CREATE VIEW recorder.sequence_edge_gap AS
WITH
    -- Each run that was sent during another vantage's silence. A send time plus a latency is when it
    -- was due there.
    held AS (
        SELECT s.site AS site, s.recorder AS recorder, s.group_addr AS group_addr, s.source_addr AS source_addr,
            s.channel_id AS channel_id, s.dst_port AS dst_port, s.shared_counter AS shared_counter,
            (s.site, s.recorder, s.group_addr, s.source_addr, s.channel_id, s.dst_port, s.shared_counter, s.nth) AS silence,
            s.from_ns AS from_ns, s.to_ns AS to_ns, s.began_with_join AS began_with_join,
            s.has_before AS has_before, s.has_after AS has_after, s.before AS before, s.after AS after,
            s.highest AS highest, s.lowest AS lowest,
            has_before AND before.2 >= from_ns AS starts_at_arrival, has_after AND after.2 <= to_ns AS ends_at_arrival,
            (toString(r.site), toString(r.recorder)) AS holder, r.feed AS holder_feed, r.reset_count AS reset_count,
            r.first_seq AS first_seq, r.last_seq AS last_seq, r.points AS points,
            r.first_end.1 AS sent_from, r.last_end.1 AS sent_to,
            if(r.on_line.4 = 1, 100000000, 10000000) AS stamps_apart,
            has_before AND sent_from <= before.1 + stamps_apart AND before.3 = reset_count
                AND toInt128(first_seq) - 1 <= highest AS continues,
            has_after AND sent_to >= after.1 - stamps_apart AND after.3 = reset_count
                AND toInt128(last_seq) + 1 >= lowest AS leads_in,
            r.first_end AS run_first, r.last_end AS run_last,
            least(multiIf(has_after, after.4, has_before, before.4, r.first_end.4), r.first_end.4 + 1000000000) AS start_latency,
            multiIf(has_before, before.4, has_after, after.4, r.first_end.4) AS end_latency,
            from_ns + 100000000 - start_latency AS earliest, to_ns - 100000000 - end_latency AS latest
        FROM (
            SELECT t.*, arrayJoin(arrayPushFront(p.others, (t.group_addr, t.source_addr, t.dst_port, 0))) AS on_line,
                on_line.1 AS for_group, on_line.2 AS for_source, on_line.3 AS for_port
            FROM recorder.sequence_stretch AS t
            LEFT JOIN recorder.other_lines AS p
                ON t.group_addr = p.line_group AND t.source_addr = p.line_source AND t.channel_id = p.line_channel
                AND t.dst_port = p.line_port
        ) AS r
        INNER JOIN recorder.sequence_silence AS s
            ON r.for_group = s.group_addr AND r.for_source = s.source_addr AND r.channel_id = s.channel_id
            AND r.for_port = s.dst_port AND r.shared_counter = s.shared_counter
        LEFT JOIN (SELECT site, recorder, min(env) AS holder_env FROM recorder.listening GROUP BY site, recorder) AS e
            ON r.site = e.site AND r.recorder = e.recorder
        -- Two environments may use one group, each with publishers of its own.
        WHERE (has_before OR has_after OR e.holder_env = '' OR e.holder_env = s.env)
            AND r.is_run = 1 AND (r.site != s.site OR r.recorder != s.recorder OR r.on_line.4 = 1) AND sent_from > 0
            AND (NOT has_before OR before.1 <= sent_to) AND (NOT has_after OR sent_from <= after.1)
            AND from_ns - 60000000000 <= r.last_end.2 AND r.first_end.2 <= to_ns + 60000000000
    ),
    -- Of those, the numbers that the vantage lacks, and that were due while it listened. A network
    -- gets 5 s to forward a feed that was already running when it was joined.
    pieces AS (
        SELECT *,
            arrayFilter(it -> starts_at_arrival OR it.2 >= earliest + join_ns, points) AS after_start,
            arrayFilter(it -> ends_at_arrival OR it.2 <= latest, points) AS before_end,
            greatest(toInt128(arrayMin(it -> it.1, after_start)), if(continues, toInt128(highest) + 1, 0)) AS piece_from,
            least(toInt128(arrayMax(it -> it.1, before_end)), if(leads_in, toInt128(lowest) - 1, toInt128(last_seq))) AS piece_to,
            (sent_from, first_seq, sent_to, piece_from, piece_to, run_first.4) AS place
        FROM (
            SELECT *, began_with_join * max(sent_from < earliest) OVER (PARTITION BY silence) * 5000000000 AS join_ns,
                minIf(run_first, continues) OVER (PARTITION BY silence, holder) AS holder_first,
                maxIf(run_last, leads_in) OVER (PARTITION BY silence, holder) AS holder_last
            FROM held
        )
        WHERE notEmpty(after_start) AND notEmpty(before_end) AND piece_from <= piece_to
            AND (continues OR NOT has_before OR sent_from > before.1) AND (leads_in OR NOT has_after OR sent_to < after.1)
    ),
    -- A new era begins where the Reset Count changes or the numbers go back.
    eras AS (
        SELECT *, sum(previous.1 != reset_count OR first_seq < previous.2 OR (sent_from > previous.4 AND first_seq <= previous.3))
            OVER (PARTITION BY silence ORDER BY place) AS era
        FROM (
            SELECT *, any((reset_count, first_seq, last_seq, sent_to)) OVER (
                PARTITION BY silence ORDER BY place ROWS BETWEEN 1 PRECEDING AND 1 PRECEDING) AS previous
            FROM pieces
        )
    ),
    gaps AS (
        SELECT site, recorder, group_addr, source_addr, channel_id, dst_port, reset_count,
            toUInt64(min(piece_from)) AS missing_from, toUInt64(max(piece_to)) AS missing_to,
            arraySort(groupUniqArray(holder)) AS seen_at, argMin(holder_feed, place) AS other_feed,
            any(has_before OR has_after) AS was_heard,
            -- A step shows against the vantage's own clock, or the holder's at the vantage's arrival.
            NOT argMin(starts_at_arrival OR abs(start_latency - run_first.4) < 1000000000
                    OR (holder_last.1 > 0 AND abs(holder_last.4 - run_first.4) < 1000000000), place)
                OR NOT argMax(ends_at_arrival OR abs(end_latency - run_last.4) < 1000000000
                    OR (holder_first.1 > 0 AND abs(holder_first.4 - run_last.4) < 1000000000),
                    (run_last, place)) AS clock_stepped,
            arraySort([
                if(any(starts_at_arrival), any(before.2), greatest(any(from_ns), min(sent_from) + argMin(start_latency, place) - 1000000000)),
                if(any(ends_at_arrival), any(after.2), least(any(to_ns), max(sent_to) + argMax(end_latency, (run_last, place)) + 1000000000))
            ]) AS due
        FROM (
            SELECT *, sum(piece_from > reached + 1) OVER (PARTITION BY silence, era ORDER BY place) AS nth_gap
            FROM (
                SELECT *, max(piece_to) OVER (
                    PARTITION BY silence, era ORDER BY place ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS reached
                FROM eras
            )
        )
        GROUP BY site, recorder, group_addr, source_addr, channel_id, dst_port, reset_count, silence, era, nth_gap
    )
SELECT g.site AS site, g.recorder AS recorder, l.env AS env, if(l.feed = '', g.other_feed, l.feed) AS feed,
    l.port_role AS port_role, g.group_addr AS group_addr, g.source_addr AS source_addr, g.channel_id AS channel_id,
    g.dst_port AS dst_port, g.reset_count AS reset_count, g.missing_from AS missing_from, g.missing_to AS missing_to,
    toUInt64(g.missing_to - g.missing_from) + 1 AS missing_count,
    fromUnixTimestamp64Nano(toInt64(g.due[1])) AS before_ts, fromUnixTimestamp64Nano(toInt64(g.due[2])) AS after_ts,
    g.seen_at AS seen_at,
    arraySort(it -> (it != 'blind', it), arrayMap(it -> it.1,
        arrayFilter(it -> it.1 NOT IN ('joining', 'watched') AND it.2 < g.due[2] AND g.due[1] < it.3, l.spans))) AS troubles,
    multiIf(notEmpty(troubles), troubles[1],
        NOT arrayExists(it -> it.1 = 'watched' AND it.2 <= g.due[1] AND g.due[2] <= it.3, l.spans), 'host_unwatched',
        g.clock_stepped, 'uncertain_series', 'held_elsewhere') AS reason,
    multiIf(reason = 'held_elsewhere', 'path', reason = 'blind', 'recorder', 'unverifiable') AS verdict
FROM gaps AS g
INNER JOIN recorder.listening_port AS l
    ON g.site = l.site AND g.recorder = l.recorder AND g.group_addr = l.group_addr AND g.dst_port = l.dst_port
WHERE g.was_heard OR reason != 'incomplete_capture';
