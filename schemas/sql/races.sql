CREATE VIEW recorder.book_top_settled AS
SELECT * FROM recorder.book_top FINAL;

-- Each state that a message caused, numbered within its era. A missed state shifts the numbers
-- after it, so pair with `book_top_race` and not on `occurrence`.
CREATE VIEW recorder.book_top_occurrence AS
SELECT b.observation AS observation, b.site AS site, b.recorder AS recorder, b.env AS env,
    b.feed AS feed, b.source_addr AS source_addr, b.channel_id AS channel_id, b.dst_port AS dst_port,
    b.source_id AS source_id, b.instrument_id AS instrument_id, b.symbol AS symbol,
    b.state_key AS state_key, b.recv_ts AS recv_ts, b.send_ts AS send_ts,
    b.sequence_number AS sequence_number, b.price_exp AS price_exp, b.qty_exp AS qty_exp,
    b.book_certain AS book_certain, b.uncertain_reason AS uncertain_reason,
    e.anchor_ts AS era_anchor_ts, e.anchor_seq AS era_anchor_seq, e.anchor_certain AS anchor_certain,
    row_number() OVER (
        PARTITION BY b.observation, b.feed, b.channel_id, b.instrument_id, e.anchor_ts, b.state_key
        ORDER BY b.recv_ts, b.change_index) AS occurrence
FROM (SELECT * FROM recorder.book_top_settled WHERE from_anchor = 0) AS b
ASOF LEFT JOIN recorder.era_opening AS e
    ON b.site = e.site AND b.recorder = e.recorder AND b.feed = e.feed AND b.source_addr = e.source_addr
    AND b.channel_id = e.channel_id AND b.dst_port = e.dst_port AND b.recv_ts >= e.anchor_ts;

-- The rows that can race: changes of the top that a message caused. A series is one publisher as
-- one observation point sees it.
CREATE VIEW recorder.book_top_change AS
SELECT *, toUnixTimestamp64Nano(recv_ts) AS recv_ns, intDiv(recv_ns, 3600000000000) AS hour,
    (source_addr, toString(observation)) AS series
FROM recorder.book_top_settled
WHERE from_anchor = 0 AND certainty_only = 0;

-- How far each series runs behind the channel's first, in each hour, and how much that varies.
-- It is measured on states that each saw only once, which cannot be mistaken for another.
CREATE VIEW recorder.book_top_offset AS
SELECT feed, channel_id, hour, series, toInt64(quantileExact(0.5)(behind_ns)) AS offset_ns,
    toInt64(quantileExact(0.95)(behind_ns) - quantileExact(0.05)(behind_ns)) AS spread_ns
FROM (
    SELECT feed, channel_id, hour, series, first_series,
        at_ns - anyIf(at_ns, series = first_series) OVER state AS behind_ns,
        countIf(series = first_series) OVER state AS is_shared
    FROM (
        SELECT feed, channel_id, hour, instrument_id, state_key, series, min(recv_ns) AS at_ns,
            count() AS times, min(series) OVER (PARTITION BY feed, channel_id, hour) AS first_series
        FROM recorder.book_top_change
        GROUP BY feed, channel_id, hour, instrument_id, state_key, series
    )
    WHERE times = 1
    WINDOW state AS (PARTITION BY feed, channel_id, hour, instrument_id, state_key)
)
WHERE is_shared = 1
GROUP BY feed, channel_id, hour, series;

-- Each state once, with who saw it first and by how much. One that only one point saw has a null
-- lead. One publisher's rows pair by era, sequence number and message index. Two publishers' pair
-- if, once their offset is taken out, each is the other's nearest and they are within the spread.
CREATE VIEW recorder.book_top_race AS
WITH
    messages AS (
        SELECT c.feed AS feed, c.channel_id AS channel_id, c.instrument_id AS instrument_id,
            c.state_key AS state_key, c.source_addr AS publisher, min(c.recv_ns - o.offset_ns) AS at_ns,
            max(o.spread_ns) AS spread_ns, groupArray((c.recv_ts, toString(c.observation))) AS seen,
            any(c.symbol) AS symbol, min(c.book_certain) AS certain,
            groupUniqArrayIf((assumeNotNull(c.price_exp), assumeNotNull(c.qty_exp)), c.undefined = 0) AS exponents
        FROM recorder.book_top_change AS c
        LEFT JOIN recorder.book_top_offset AS o
            ON c.feed = o.feed AND c.channel_id = o.channel_id AND c.hour = o.hour AND c.series = o.series
        GROUP BY feed, channel_id, instrument_id, state_key, publisher,
            c.reset_count, c.send_ts, c.sequence_number, c.message_index
    ),
    linked AS (
        SELECT *, row_number() OVER run AS nth, count() OVER run AS total,
            lagInFrame(publisher) OVER run AS previous, at_ns - lagInFrame(at_ns) OVER run AS after_ns,
            nth > 1 AND previous != publisher
                AND after_ns <= 2 * greatest(spread_ns, lagInFrame(spread_ns) OVER run) + 100000
                AND NOT (nth < total AND leadInFrame(publisher) OVER run = previous
                    AND leadInFrame(at_ns) OVER run - at_ns < after_ns)
                AND NOT (nth > 2 AND lagInFrame(publisher, 2) OVER run = publisher
                    AND at_ns - after_ns - lagInFrame(at_ns, 2) OVER run <= after_ns) AS joins
        FROM messages
        WINDOW run AS (
            PARTITION BY feed, channel_id, instrument_id, state_key ORDER BY at_ns, publisher
            ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING)
    ),
    races AS (
        SELECT feed, channel_id, instrument_id, state_key, occurrence, max(symbol) AS any_symbol,
            arraySort(groupArrayArray(seen)) AS sightings,
            arrayFilter((it, nth) -> nth = 1, sightings, arrayEnumerateUniq(arrayMap(it -> it.2, sightings))) AS firsts,
            min(certain) AS book_certain, length(groupUniqArrayArray(exponents)) <= 1 AS exponents_agree
        FROM (
            SELECT *, countIf(NOT joins) OVER (
                PARTITION BY feed, channel_id, instrument_id, state_key ORDER BY nth
                ROWS UNBOUNDED PRECEDING) AS occurrence
            FROM linked
        )
        GROUP BY feed, channel_id, instrument_id, state_key, occurrence
    )
SELECT feed, channel_id, instrument_id, state_key, occurrence, any_symbol AS symbol,
    length(firsts) AS observations, arraySort(arrayMap(it -> it.2, firsts)) AS observed_by,
    firsts[1].2 AS first_observation, firsts[-1].2 AS last_observation,
    firsts[1].1 AS first_recv_ts, firsts[-1].1 AS last_recv_ts,
    if(observations > 1, (toUnixTimestamp64Nano(last_recv_ts) - toUnixTimestamp64Nano(first_recv_ts)) / 1e6, NULL) AS lead_ms,
    book_certain, exponents_agree
FROM races;
