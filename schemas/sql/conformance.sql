-- Each object's newest judgement, whichever rule set made it.
CREATE VIEW recorder.conformance_judged_latest AS
SELECT * FROM recorder.conformance_judged FINAL
WHERE (site, recorder, object_key, run_ts) GLOBAL IN (
    SELECT site, recorder, object_key, max(run_ts) FROM recorder.conformance_judged
    GROUP BY site, recorder, object_key
);

-- The findings of those judgements.
CREATE VIEW recorder.conformance_finding_latest AS
SELECT * FROM recorder.conformance_finding FINAL
WHERE (site, recorder, object_key, run_ts) GLOBAL IN (
    SELECT site, recorder, object_key, max(run_ts) FROM recorder.conformance_judged
    GROUP BY site, recorder, object_key
);
