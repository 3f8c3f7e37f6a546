-- Each gap, with an id and its times in order, in nanoseconds. Release 0.1.0 called a gap clean in
-- spite of its interface drops, and did not state its spare overruns.
CREATE VIEW recorder.gap_keyed AS
SELECT g.* EXCEPT (loaded_ts, retracted, clean, reason, spare_overruns),
    toUInt8(g.clean = 1 AND ifNull(g.interface_drops, 0) = 0) AS clean,
    if(g.clean = 1 AND ifNull(g.interface_drops, 0) > 0, 'interface_drops', toString(g.reason)) AS reason,
    if(g.verdict = 'upstream' AND g.spare_overruns IS NULL,
        toUInt64(g.interface_drops - g.missing_count), g.spare_overruns) AS spare_overruns,
    sipHash128(site, recorder, feed, group_addr, source_addr, channel_id, dst_port, reset_count,
        before_ts, missing_from) AS gap_id,
    arraySort([toUnixTimestamp64Nano(before_send_ts), toUnixTimestamp64Nano(after_send_ts)]) AS sent,
    arraySort([toUnixTimestamp64Nano(before_ts), toUnixTimestamp64Nano(after_ts)]) AS received
FROM recorder.sequence_gap AS g FINAL;

-- What each vantage says about a range of numbers: that it `held` them, that they were `absent`,
-- or that it missed them and is `unsure` why.
CREATE VIEW recorder.sequence_witness AS
SELECT site, recorder, group_addr, source_addr, channel_id, dst_port, reset_count,
    'held' AS says, first_seq, last_seq,
    arraySort([toUnixTimestamp64Nano(first_send_ts), toUnixTimestamp64Nano(last_send_ts)]) AS sent,
    arraySort([toUnixTimestamp64Nano(first_ts), toUnixTimestamp64Nano(last_ts)]) AS received
FROM recorder.sequence_run FINAL
UNION ALL
SELECT site, recorder, group_addr, source_addr, channel_id, dst_port, reset_count,
    if(clean = 1, 'absent', 'unsure'), missing_from, missing_to, sent, received
FROM recorder.gap_keyed;

-- The same, and again for each other line of the feed. There, `held` becomes `line`, and a number
-- may have been stamped up to 100 ms apart.
CREATE VIEW recorder.sequence_witness_by_line AS
SELECT w.site AS site, w.recorder AS recorder, on_line.1 AS group_addr, on_line.2 AS source_addr,
    w.channel_id AS channel_id, on_line.3 AS dst_port, w.reset_count AS reset_count,
    if(on_line.4 = 1 AND w.says = 'held', 'line', w.says) AS says, w.first_seq AS first_seq,
    w.last_seq AS last_seq, w.received AS received,
    [toInt128(w.sent[1]) - 100000000 * on_line.4, toInt128(w.sent[2]) + 100000000 * on_line.4] AS sent
FROM (
    SELECT s.*, arrayJoin(arrayPushFront(p.others, (s.group_addr, s.source_addr, s.dst_port, 0))) AS on_line
    FROM recorder.sequence_witness AS s
    LEFT JOIN recorder.other_lines AS p
        ON s.group_addr = p.line_group AND s.source_addr = p.line_source AND s.channel_id = p.line_channel
        AND s.dst_port = p.line_port
) AS w;

-- Each gap with each statement about part of it. Two ranges are of one era if their send times
-- overlap, and of one occasion if their receive times come within 60 s.
--
-- To join ranges by equality, each is given the smallest scale at which it lies in one or two
-- cells. Two that overlap share a cell at the larger of their scales.
CREATE VIEW recorder.gap_witness AS
WITH [7, 14, 21, 28, 35, 63] AS scales
SELECT DISTINCT g.gap_id AS gap_id, w.says AS says,
    toString(w.site) AS other_site, toString(w.recorder) AS other_recorder,
    greatest(w.first_seq, g.missing_from) AS first_seq, least(w.last_seq, g.missing_to) AS last_seq
FROM (
    SELECT *, arrayFirst(s -> bitShiftRight(last_seq - first_seq, s) = 0, scales) AS own,
        arrayJoin(arrayConcat([(own, 0)], arrayMap(s -> (s, 1), arrayFilter(s -> s > own, (
            SELECT groupUniqArray(arrayFirst(s -> bitShiftRight(missing_to - missing_from, s) = 0, scales))
            FROM recorder.sequence_gap))))) AS scale,
        arrayJoin(arrayDistinct([bitShiftRight(first_seq, scale.1), bitShiftRight(last_seq, scale.1)])) AS cell
    FROM recorder.sequence_witness_by_line
) AS w
INNER JOIN (
    SELECT gap_id, site, group_addr, source_addr, channel_id, dst_port, reset_count,
        missing_from, missing_to, sent, received,
        arrayFirst(s -> bitShiftRight(missing_to - missing_from, s) = 0, scales) AS own,
        arrayJoin(arrayConcat([(own, 1)], arrayMap(s -> (s, 0), arrayFilter(s -> s >= own, scales)))) AS scale,
        arrayJoin(arrayDistinct([bitShiftRight(missing_from, scale.1), bitShiftRight(missing_to, scale.1)])) AS cell
    FROM recorder.gap_keyed
) AS g
    ON w.group_addr = g.group_addr AND w.source_addr = g.source_addr AND w.channel_id = g.channel_id
    AND w.dst_port = g.dst_port AND w.reset_count = g.reset_count AND w.scale = g.scale AND w.cell = g.cell
WHERE w.first_seq <= g.missing_to AND g.missing_from <= w.last_seq
    AND w.sent[1] <= g.sent[2] AND g.sent[1] <= w.sent[2]
    AND w.received[1] - 60000000000 <= g.received[2] AND g.received[1] - 60000000000 <= w.received[2]
    AND (w.says IN ('held', 'line') OR lower(w.site) != lower(g.site));

-- The send times of each gap's ends, from the datagram rows of those who hold them.
CREATE VIEW recorder.gap_sent_elsewhere AS
SELECT g.site AS site, g.recorder AS recorder, g.source_addr AS source_addr,
    g.channel_id AS channel_id, g.dst_port AS dst_port, g.era_anchor_ts AS era_anchor_ts,
    g.missing_from AS missing_from, uniqExact(d.sequence_number) AS seqs_held_in_base_rows,
    toNullable(min(d.send_ts)) AS sent_from_ts, toNullable(max(d.send_ts)) AS sent_to_ts,
    arraySort(groupUniqArray((toString(d.site), toString(d.recorder)))) AS held_by, g.gap_id AS gap_id
FROM (
    SELECT site, recorder, group_addr, source_addr, channel_id, dst_port, reset_count, sequence_number, send_ts
    FROM recorder.datagram
    WHERE (source_addr, channel_id, dst_port, sequence_number) GLOBAL IN (
        SELECT source_addr, channel_id, dst_port, arrayJoin([missing_from, missing_to])
        FROM recorder.sequence_gap)
) AS d
INNER JOIN (SELECT *, arrayJoin([missing_from, missing_to]) AS edge FROM recorder.gap_keyed) AS g
    ON d.group_addr = g.group_addr AND d.source_addr = g.source_addr AND d.channel_id = g.channel_id
    AND d.dst_port = g.dst_port AND d.reset_count = g.reset_count AND d.sequence_number = g.edge
WHERE toUnixTimestamp64Nano(d.send_ts) BETWEEN g.sent[1] AND g.sent[2]
    AND (d.site != g.site OR d.recorder != g.recorder)
GROUP BY site, recorder, source_addr, channel_id, dst_port, era_anchor_ts, missing_from, gap_id;

-- Every gap with its final verdict, split wherever that changes. `dz-recorder report` applies the
-- same rule to files.
CREATE VIEW recorder.sequence_gap_cross_site AS
WITH
    -- For each gap: the numbers at which a statement starts or ends, and those in force from there.
    changes AS (
        SELECT gap_id, arraySort(it -> it.1, groupArray((seq, in_force))) AS steps
        FROM (
            SELECT gap_id, seq,
                (sumMap(delta.1, delta.2) OVER (
                    PARTITION BY gap_id ORDER BY seq ROWS UNBOUNDED PRECEDING)).1 AS in_force
            FROM (
                SELECT gap_id, edge.1 AS seq,
                    sumMap([concat(left(says, 1), hex(other_site), ':', hex(other_recorder))], [toInt64(edge.2)]) AS delta
                FROM recorder.gap_witness
                ARRAY JOIN [(first_seq, 1), (last_seq + 1, -1)] AS edge
                GROUP BY gap_id, seq
            )
        )
        GROUP BY gap_id
    ),
    -- A site that recorded the instance within a day is expected to speak.
    recording AS (
        SELECT group_addr, source_addr, channel_id, dst_port,
            intDiv(toUnixTimestamp64Nano(start_ts), 86400000000000) + arrayJoin([-1, 0, 1]) AS day,
            groupUniqArray(toString(site)) AS sites
        FROM recorder.segment_coverage FINAL
        GROUP BY group_addr, source_addr, channel_id, dst_port, day
    ),
    -- For each gap during which its NIC overran: how much the recorder's other feeds miss within 5 s,
    -- that the same overruns would have to explain. That is all that starts before the end of that
    -- time, less all that ends before its start.
    rivals AS (
        SELECT gap_id, toUInt64(sumIf(started - own_started, step = 'to') - sumIf(ended - own_ended, step = 'from')) AS rivals_missing
        FROM (
            SELECT gap_id, event.3 AS step,
                sumIf(toInt128(missing_count), step = 'start') OVER all_feeds AS started,
                sumIf(toInt128(missing_count), step = 'end') OVER all_feeds AS ended,
                sumIf(toInt128(missing_count), step = 'start') OVER own_feed AS own_started,
                sumIf(toInt128(missing_count), step = 'end') OVER own_feed AS own_ended
            FROM recorder.gap_keyed
            ARRAY JOIN [(received[1] - 5000000000, 0, 'from'), (received[1], 1, 'start'),
                (received[2], 2, 'end'), (received[2] + 5000000000, 3, 'to')] AS event
            WHERE spare_overruns IS NOT NULL AND verdict != 'recorder'
            WINDOW all_feeds AS (PARTITION BY site, recorder ORDER BY event ROWS UNBOUNDED PRECEDING),
                own_feed AS (PARTITION BY site, recorder, feed ORDER BY event ROWS UNBOUNDED PRECEDING)
        )
        GROUP BY gap_id
    ),
    stretches AS (
        SELECT gap_id, stretch.1 AS seq, stretch_end - seq AS numbers,
            arrayMap(it -> (left(it, 1), unhex(splitByChar(':', substring(it, 2))[1]), unhex(splitByChar(':', it)[2])), stretch.2) AS said,
            arrayMap(it -> (it.2, it.3), arrayFilter(it -> it.1 = 'l' OR (it.1 = 'h' AND (it.2 != site OR it.3 != recorder)), said)) AS holders,
            arrayMap(it -> it.2, arrayFilter(it -> it.1 = 'a', said)) AS absent,
            arrayMap(it -> (it.2, it.3), arrayFilter(it -> it.1 = 'u', said)) AS unsure,
            arrayFilter(other -> lower(other) != lower(site) AND NOT arrayExists(it -> it.1 != 'u' AND lower(it.2) = lower(other), said), sites) AS withholding,
            multiIf(
                reason = 'interface_overruns' AND is_contested, 'interface_drops',
                clean = 0, toString(reason),
                has(said, ('h', toString(site), toString(recorder))), 'arrived_late',
                notEmpty(holders), 'held_elsewhere',
                notEmpty(withholding), 'site_withholds',
                empty(absent), 'single_site',
                'missed_everywhere') AS ruling
        FROM (
            SELECT g.gap_id AS gap_id, g.site AS site, g.recorder AS recorder, g.clean AS clean,
                g.reason AS reason, r.sites AS sites, g.missing_to AS missing_to,
                o.rivals_missing > ifNull(g.spare_overruns, 0) AS is_contested,
                arrayPushFront(c.steps, (g.missing_from, [])) AS starts,
                arrayPushBack(arrayMap(it -> it.1, c.steps), g.missing_to + 1) AS ends
            FROM (SELECT *, intDiv(toUnixTimestamp64Nano(before_ts), 86400000000000) AS day FROM recorder.gap_keyed) AS g
            LEFT JOIN changes AS c ON g.gap_id = c.gap_id
            LEFT JOIN rivals AS o ON g.gap_id = o.gap_id
            LEFT JOIN recording AS r
                ON g.group_addr = r.group_addr AND g.source_addr = r.source_addr
                AND g.channel_id = r.channel_id AND g.dst_port = r.dst_port AND g.day = r.day
        )
        ARRAY JOIN starts AS stretch, ends AS stretch_end
        WHERE stretch_end > seq
    ),
    pieces AS (
        SELECT gap_id, parts[1].1 AS piece_from, toUInt64(arraySum(it -> it.2, parts)) AS piece_count,
            parts[1].3 AS ruling,
            arraySort(arrayDistinct(arrayFlatten(arrayMap(it -> it.4, parts)))) AS seen_at,
            toUInt64(arraySum(it -> it.2 * notEmpty(it.4), parts)) AS seqs_seen_elsewhere,
            toUInt64(arraySum(it -> it.2 * notEmpty(it.5), parts)) AS seqs_absent,
            toUInt64(arraySum(it -> it.2 * (notEmpty(it.4) OR notEmpty(it.5) OR notEmpty(it.6)), parts)) AS seqs_expanded,
            length(arrayDistinct(arrayFlatten(arrayMap(it -> it.5, parts)))) AS absent_sites,
            arrayDistinct(arrayFlatten(arrayMap(it -> it.6, parts))) AS blocking,
            arraySort(arrayDistinct(arrayFlatten(arrayMap(it -> it.7, parts)))) AS withholding_sites
        FROM (
            SELECT gap_id,
                arraySort(it -> it.1, groupArray((seq, numbers, ruling, holders, absent, unsure, withholding))) AS sorted,
                arraySplit((it, previous) -> it.3 != previous.3, sorted, arrayRotateRight(sorted, 1)) AS split
            FROM stretches
            GROUP BY gap_id
        )
        ARRAY JOIN split AS parts
    )
SELECT g.site AS site, g.recorder AS recorder, g.env AS env, g.feed AS feed, g.port_role AS port_role,
    g.group_addr AS group_addr, g.source_addr AS source_addr, g.channel_id AS channel_id,
    g.dst_port AS dst_port, g.reset_count AS reset_count, g.era_index AS era_index,
    g.era_anchor_ts AS era_anchor_ts, g.anchor_certain AS anchor_certain,
    p.piece_from AS missing_from, toUInt64(p.piece_from + (p.piece_count - 1)) AS missing_to,
    p.piece_count AS missing_count, g.reference_seqs AS reference_seqs,
    g.before_ts AS before_ts, g.after_ts AS after_ts, g.admitted_recorder AS admitted_recorder,
    g.admitted_scope AS admitted_scope,
    if(g.clean = 1, p.piece_count, g.unexplained_count) AS unexplained_count,
    g.interface_drops AS interface_drops, g.on_redundant_path AS on_redundant_path,
    g.object_key AS object_key, p.seqs_expanded AS seqs_expanded, toUInt8(1) AS expansion_complete,
    p.seqs_seen_elsewhere AS seqs_seen_elsewhere, p.seqs_absent AS seqs_absent,
    p.absent_sites AS absent_sites, length(p.blocking) AS blocked_vantages,
    toUInt64(arrayCount(it -> NOT has(arrayMap(vantage -> vantage.1, p.blocking), it), p.withholding_sites)) AS silent_vantages,
    p.seen_at AS seen_at,
    multiIf(notEmpty(p.seen_at), 1, p.ruling = 'missed_everywhere', 0, NULL) AS seen_elsewhere,
    if(notEmpty(p.seen_at), s.sent_from_ts, NULL) AS sent_from_ts,
    if(notEmpty(p.seen_at), s.sent_to_ts, NULL) AS sent_to_ts,
    multiIf(p.ruling = 'held_elsewhere', 'path', p.ruling = 'missed_everywhere', 'publisher',
        p.ruling = 'interface_drops', 'unverifiable', toString(g.verdict)) AS verdict,
    p.ruling AS reason, p.withholding_sites AS withholding_sites, g.missing_from AS gap_from,
    g.host_evidence AS host_evidence, toUInt8(0) AS at_edge
FROM recorder.gap_keyed AS g
INNER JOIN pieces AS p ON g.gap_id = p.gap_id
LEFT JOIN recorder.gap_sent_elsewhere AS s ON g.gap_id = s.gap_id
UNION ALL
SELECT site, recorder, env, feed, port_role, group_addr, source_addr, channel_id, dst_port, reset_count,
    0, before_ts, 0, missing_from, missing_to, missing_count, missing_count, before_ts, after_ts, 0, '',
    if(reason = 'blind', 0, missing_count), NULL, NULL, '', missing_count, 1, missing_count, 0, 0, 0, 0,
    seen_at, 1, NULL, NULL, verdict, reason, [], missing_from, '', 1
FROM recorder.sequence_edge_gap;

-- The statements about each gap, summed up.
CREATE VIEW recorder.gap_cross_site_evidence AS
SELECT site, recorder, source_addr, channel_id, dst_port, era_anchor_ts, gap_from AS missing_from,
    sum(v.seqs_expanded) AS seqs_expanded, toUInt8(1) AS expansion_complete,
    sum(v.seqs_seen_elsewhere) AS seqs_held, sum(v.seqs_absent) AS seqs_absent,
    max(v.absent_sites) AS absent_sites, max(v.blocked_vantages) AS blocked_vantages,
    arraySort(groupUniqArrayArray(v.seen_at)) AS held_by
FROM recorder.sequence_gap_cross_site AS v
GROUP BY site, recorder, feed, source_addr, channel_id, dst_port, era_anchor_ts, gap_from;

-- A row for each missing number and each statement about it, the first 1,048,576 of each at most.
CREATE VIEW recorder.gap_vantage_seq AS
SELECT g.site AS site, g.recorder AS recorder, g.source_addr AS source_addr, g.channel_id AS channel_id,
    g.dst_port AS dst_port, g.era_anchor_ts AS era_anchor_ts, g.missing_from AS missing_from,
    w.first_seq + arrayJoin(range(toUInt64(least(w.last_seq - w.first_seq + 1, 1048576)))) AS sequence_number,
    w.last_seq - w.first_seq < 1048576 AS expansion_complete,
    w.other_site AS other_site, w.other_recorder AS other_recorder,
    multiIf(w.says = 'absent', 1, w.says = 'unsure', 0, NULL) AS other_overflow_free,
    w.says IN ('absent', 'unsure') AS missed, lower(w.other_site) != lower(g.site) AS independent, w.says IN ('held', 'line') AS held,
    w.says = 'absent' AS absence_admissible
FROM recorder.gap_keyed AS g
INNER JOIN recorder.gap_witness AS w ON g.gap_id = w.gap_id;
