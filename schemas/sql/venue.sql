-- Each object's newest derivation: a row that only an earlier one gave is left out.
CREATE VIEW recorder.venue_book_top_settled AS
SELECT * EXCEPT (latest_observation, latest_key, latest_ts)
FROM (SELECT * FROM recorder.venue_book_top FINAL) AS t
GLOBAL LEFT JOIN (
    SELECT observation AS latest_observation, object_key AS latest_key, max(run_ts) AS latest_ts
    FROM recorder.venue_object
    GROUP BY observation, object_key
) AS o ON observation = latest_observation AND object_key = latest_key
WHERE run_ts >= ifNull(latest_ts, run_ts);

-- Each state, numbered. A missed state shifts the numbers after it, so pair with `feed_race` and
-- not on `occurrence`.
CREATE VIEW recorder.venue_book_top_occurrence AS
SELECT observation, env, feed, connection, symbol, upper(trimBoth(symbol)) AS symbol_key, book_key,
    recv_ts, price_exp, qty_exp, upstream_sid, upstream_seq, object_key,
    row_number() OVER (
        PARTITION BY observation, feed, symbol_key, book_key
        ORDER BY recv_ts, segment_seq, object_key, message_index, change_index) AS occurrence
FROM recorder.venue_book_top_settled;

CREATE VIEW recorder.publisher_book_top_occurrence AS
SELECT observation, env, feed, symbol, upper(trimBoth(symbol)) AS symbol_key, book_key, recv_ts,
    assumeNotNull(price_exp) AS price_exp, assumeNotNull(qty_exp) AS qty_exp,
    row_number() OVER (
        PARTITION BY observation, feed, symbol_key, book_key
        ORDER BY recv_ts, channel_id, instrument_id, sequence_number, message_index) AS occurrence
FROM recorder.book_top_change
WHERE book_key != 0 AND undefined = 0;

CREATE VIEW recorder.feed_race_occurrence AS
SELECT observation, env, feed, symbol, symbol_key, book_key, recv_ts, price_exp, qty_exp, occurrence
FROM recorder.venue_book_top_occurrence
UNION ALL
SELECT observation, env, feed, symbol, symbol_key, book_key, recv_ts, price_exp, qty_exp, occurrence
FROM recorder.publisher_book_top_occurrence;

-- The rows that can race. An origin is a venue's recording or a publisher's channel, and all that
-- saw one of its messages have the same `message`. A venue's series sort first, so offsets are
-- measured from one wherever a symbol has one.
CREATE VIEW recorder.feed_race_change AS
SELECT *, upper(trimBoth(symbol)) AS symbol_key, toUnixTimestamp64Nano(recv_ts) AS recv_ns,
    intDiv(recv_ns, 3600000000000) AS hour,
    min(series) OVER (PARTITION BY feed, symbol_key, hour) AS first_series
FROM (
    SELECT feed, symbol, book_key, recv_ts, price_exp, qty_exp, observation,
        (toIPv4(0), toString(observation)) AS series, cityHash64(observation) AS origin,
        cityHash64(object_key, message_index, change_index) AS message
    FROM recorder.venue_book_top_settled
    UNION ALL
    SELECT feed, symbol, book_key, recv_ts, assumeNotNull(price_exp), assumeNotNull(qty_exp),
        observation, series,
        cityHash64(source_addr, group_addr, channel_id) AS origin,
        cityHash64(instrument_id, reset_count, send_ts, sequence_number, message_index) AS message
    FROM recorder.book_top_change
    WHERE book_key != 0 AND undefined = 0
);

-- How far each series runs behind the first, in each hour, and how much that varies. It is
-- measured on states that both saw only once. Where those are few, it also takes each state that
-- both saw equally often, or first and last at one distance.
CREATE VIEW recorder.feed_race_offset AS
WITH
    shared AS (
        SELECT feed, hour, first_series, series, times,
            anyIf(times, series = first_series) OVER state AS first_times,
            from_ns - anyIf(from_ns, series = first_series) OVER state AS behind_ns,
            to_ns - anyIf(to_ns, series = first_series) OVER state AS last_behind_ns
        FROM (
            SELECT feed, hour, symbol_key, book_key, first_series, series, count() AS times,
                min(recv_ns) AS from_ns, max(recv_ns) AS to_ns
            FROM recorder.feed_race_change
            GROUP BY feed, hour, symbol_key, book_key, first_series, series
        )
        WINDOW state AS (PARTITION BY feed, hour, symbol_key, book_key)
    ),
    measured AS (
        SELECT feed, hour, first_series, series, if(
            countIf(times = 1 AND first_times = 1) >= 5,
            quantilesExactIf(0.05, 0.5, 0.95)(behind_ns, times = 1 AND first_times = 1),
            quantilesExact(0.05, 0.5, 0.95)(behind_ns)) AS behind
        FROM shared
        WHERE times = first_times OR (first_times > 0 AND abs(behind_ns - last_behind_ns) <= 100000)
        GROUP BY feed, hour, first_series, series
    )
SELECT feed, hour, first_series, series, behind[2] AS offset_ns, behind[3] - behind[1] AS spread_ns
FROM measured;

-- Each state once, with who saw it first and by how much. One that only one point saw has a null
-- lead. With the offsets taken out, neighbours in time join if they are within the spread, and
-- neither's origin has a nearer one. Repeats within one clock tick pair in order.
CREATE VIEW recorder.feed_race AS
WITH
    messages AS (
        SELECT c.feed AS feed, c.symbol_key AS symbol_key, c.book_key AS book_key, c.origin AS origin,
            min(c.recv_ns - o.offset_ns) AS at_ns, max(o.spread_ns) AS spread_ns,
            groupArray((c.recv_ts, toString(c.observation), toString(c.symbol), c.price_exp, c.qty_exp)) AS seen
        FROM recorder.feed_race_change AS c
        LEFT JOIN recorder.feed_race_offset AS o
            ON c.feed = o.feed AND c.hour = o.hour AND c.first_series = o.first_series AND c.series = o.series
        GROUP BY feed, symbol_key, book_key, origin, c.message
    ),
    spaced AS (
        SELECT *, row_number() OVER own AS own_nth,
            lagInFrame(at_ns, 1, 0) OVER own AS own_before_ns,
            leadInFrame(at_ns, 1, toInt64(9223372036854775807)) OVER own AS own_after_ns
        FROM messages
        WINDOW own AS (
            PARTITION BY feed, symbol_key, book_key, origin ORDER BY at_ns
            ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING)
    ),
    linked AS (
        SELECT *, row_number() OVER run AS nth, at_ns - lagInFrame(at_ns) OVER run AS after_ns,
            nth > 1 AND (after_ns = 0 OR (
                after_ns <= 2 * greatest(spread_ns, lagInFrame(spread_ns) OVER run) + 100000
                AND at_ns - after_ns - own_before_ns > after_ns
                AND lagInFrame(own_after_ns) OVER run - at_ns >= after_ns)) AS joins
        FROM spaced
        WINDOW run AS (
            PARTITION BY feed, symbol_key, book_key ORDER BY at_ns, origin, own_nth
            ROWS UNBOUNDED PRECEDING)
    ),
    grouped AS (
        SELECT *, countIf(NOT joins) OVER (
            PARTITION BY feed, symbol_key, book_key ORDER BY nth ROWS UNBOUNDED PRECEDING) AS meeting
        FROM linked
    ),
    races AS (
        SELECT feed, symbol_key, book_key, meeting, turn, arraySort(groupArrayArray(seen)) AS sightings,
            arrayFilter((it, nth) -> nth = 1, sightings, arrayEnumerateUniq(arrayMap(it -> it.2, sightings))) AS firsts
        FROM (
            SELECT *, row_number() OVER (
                PARTITION BY feed, symbol_key, book_key, meeting, origin ORDER BY nth) AS turn
            FROM grouped
        )
        GROUP BY feed, symbol_key, book_key, meeting, turn
    )
SELECT feed, symbol_key, book_key,
    row_number() OVER (PARTITION BY feed, symbol_key, book_key ORDER BY meeting, turn) AS occurrence,
    length(firsts) AS observations, arraySort(arrayMap(it -> it.2, firsts)) AS observed_by,
    firsts[1].2 AS first_observation, firsts[-1].2 AS last_observation,
    firsts[1].1 AS first_recv_ts, firsts[-1].1 AS last_recv_ts,
    if(observations > 1, (toUnixTimestamp64Nano(last_recv_ts) - toUnixTimestamp64Nano(first_recv_ts)) / 1e6, NULL) AS lead_ms,
    arraySort(arrayDistinct(arrayMap(it -> it.3, sightings))) AS symbols, length(symbols) = 1 AS symbols_agree,
    arrayUniq(arrayMap(it -> (it.4, it.5), sightings)) = 1 AS exponents_agree
FROM races;
