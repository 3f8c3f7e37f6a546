# Each alert has an entry in docs/runbook.md. `page` means that evidence is being lost, or is about
# to be. None fires on a total, or on the eviction of objects that are loaded.
groups:
  - name: dz-recorder
    rules:
      - record: dz:own_drops:increase5m
        expr: >
          sum by (site, recorder, feed) (increase(dz_recorder_capture_drops_handle_total[5m]))
          + sum by (site, recorder, feed) (increase(dz_recorder_capture_drops_total[5m]))

      - alert: DzRecorderDown
        expr: up{job="dz-recorder"} == 0
        for: 1m
        labels: {severity: page}
        annotations:
          summary: "The recorder at {{ $labels.instance }} does not answer"
          runbook: docs/runbook.md#dzrecorderdown

      - alert: DzRecorderRestarted
        expr: changes(dz_recorder_start_timestamp_seconds[15m]) > 0
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.site }}/{{ $labels.recorder }} restarted, which is a blind interval"
          runbook: docs/runbook.md#dzrecorderrestarted

      - alert: DzActorRestarted
        expr: increase(dz_recorder_actor_restarts_total[15m]) > 0
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.site }}/{{ $labels.recorder }}: the actor {{ $labels.actor }} failed"
          runbook: docs/runbook.md#dzactorrestarted

      - alert: DzReloadFailed
        expr: dz_recorder_config_last_reload_successful == 0
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.site }}/{{ $labels.recorder }} is not running its configuration file"
          runbook: docs/runbook.md#dzreloadfailed

      - alert: DzDroppingDatagrams
        expr: dz:own_drops:increase5m > 0
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.site }}/{{ $labels.recorder }} dropped datagrams of {{ $labels.feed }}"
          runbook: docs/runbook.md#dzdroppingdatagrams

      # The other causes are of any traffic, so they matter only while the feed has gaps.
      - alert: DzHostDropping
        expr: >
          sum by (site, recorder, feed) (increase(dz_recorder_host_drops_total{cause="host"}[5m])) > 0
          or (sum by (site, recorder, feed) (increase(dz_recorder_host_drops_total[5m])) > 0
              and on (site, recorder, feed) increase(dz_recorder_missing_datagrams_total[5m]) > 0)
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.site }}/{{ $labels.recorder }}: the host drops {{ $labels.feed }} before it is captured"
          runbook: docs/runbook.md#dzhostdropping

      - alert: DzHostUnwatched
        expr: dz_recorder_unwatched{place!="netfilter_ingress"} == 1
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.site }}/{{ $labels.recorder }} cannot prove whose fault a gap in {{ $labels.feed }} is ({{ $labels.place }})"
          runbook: docs/runbook.md#dzhostunwatched

      - alert: DzCorruptDatagrams
        expr: sum by (site, recorder, feed) (increase(dz_recorder_corrupt_datagrams_total[15m])) > 0
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.site }}/{{ $labels.recorder }} received datagrams of {{ $labels.feed }} with bad checksums"
          runbook: docs/runbook.md#dzcorruptdatagrams

      - alert: DzWrongProtocol
        expr: sum by (site, recorder, feed) (increase(dz_recorder_unreadable_datagrams_total{reason="wrong_protocol"}[15m])) > 0
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.site }}/{{ $labels.recorder }} cannot judge some traffic of {{ $labels.feed }}, which does not fit its protocol"
          runbook: docs/runbook.md#dzwrongprotocol

      - alert: DzDatagramsMissing
        expr: increase(dz_recorder_missing_datagrams_total[15m]) > 0
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.site }}/{{ $labels.recorder }} is missing datagrams of {{ $labels.feed }}"
          runbook: docs/runbook.md#dzdatagramsmissing

      - alert: DzRingFilling
        expr: max_over_time(dz_recorder_ring_fill_ratio[5m]) > 0.5
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.site }}/{{ $labels.recorder }}: a ring of {{ $labels.feed }} was over half full"
          runbook: docs/runbook.md#dzringfilling

      - alert: DzFeedNotJoined
        expr: dz_recorder_joined == 0
        for: 1m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.site }}/{{ $labels.recorder }} is not joined to {{ $labels.feed }}"
          runbook: docs/runbook.md#dzfeednotjoined

      - alert: DzFeedWasBlind
        expr: increase(dz_recorder_blind_seconds_total[15m]) > 0 and dz_recorder_joined == 1
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.site }}/{{ $labels.recorder }} was blind to {{ $labels.feed }} for a while"
          runbook: docs/runbook.md#dzfeedwasblind

      - alert: DzFeedSilent
        expr: >
          sum by (site, recorder, feed) (increase(dz_recorder_datagrams_total[3m])) == 0
          and on (site, recorder, feed) dz_recorder_joined == 1
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.site }}/{{ $labels.recorder }} is joined to {{ $labels.feed }}, and nothing comes"
          runbook: docs/runbook.md#dzfeedsilent

      - alert: DzPortSilent
        expr: >
          dz_recorder_port_receiving == 0
          and on (site, recorder, feed) dz_recorder_port_receiving == 1
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.site }}/{{ $labels.recorder }} hears {{ $labels.feed }}, but not its {{ $labels.port_role }} port"
          runbook: docs/runbook.md#dzportsilent

      # Frames that nothing on the host wants can raise this counter a few times a minute.
      - alert: DzInterfaceDropping
        expr: rate(dz_recorder_interface_drops_total[5m]) > 1
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.site }}/{{ $labels.recorder }}: the device of {{ $labels.feed }} drops packets"
          runbook: docs/runbook.md#dzinterfacedropping

      - alert: DzCannotWrite
        expr: dz_recorder_writable == 0
        for: 1m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.site }}/{{ $labels.recorder }} cannot write {{ $labels.feed }} to its disk"
          runbook: docs/runbook.md#dzcannotwrite

      - alert: DzPublicationBehind
        expr: dz_recorder_archive_segments_unpublished > 3
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.site }}/{{ $labels.recorder }}: segments of {{ $labels.feed }} wait to be published"
          runbook: docs/runbook.md#dzpublicationbehind

      - alert: DzSegmentEvictedUnpublished
        expr: increase(dz_recorder_segments_evicted_unpublished_total[15m]) > 0
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.site }}/{{ $labels.recorder }} evicted part of {{ $labels.feed }} before publishing it"
          runbook: docs/runbook.md#dzsegmentevictedunpublished

  - name: dz-inline
    rules:
      - alert: DzSpoolNotDraining
        expr: dz_recorder_inline_oldest_unposted_age_seconds > 300
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.site }}/{{ $labels.recorder }}: rows of {{ $labels.feed }} are not landing"
          runbook: docs/runbook.md#dzspoolnotdraining

      - alert: DzSpoolFilling
        expr: dz_recorder_inline_spool_bytes / dz_recorder_inline_spool_budget_bytes > 0.5
        for: 1m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.site }}/{{ $labels.recorder }}: the spool of {{ $labels.feed }} is {{ $value | humanizePercentage }} full"
          runbook: docs/runbook.md#dzspoolfilling

      - alert: DzWindowLost
        expr: >
          increase(dz_recorder_inline_windows_evicted_total[15m])
          + increase(dz_recorder_inline_windows_discarded_total[15m]) > 0
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.site }}/{{ $labels.recorder }} lost rows of {{ $labels.feed }} before they landed"
          runbook: docs/runbook.md#dzwindowlost

  - name: dz-loader
    rules:
      - record: dz:archive_used_bytes
        expr: sum by (site, recorder) (dz_recorder_archive_disk_bytes)

      # What the archive can grow to: its budget, or the disk if that ends first.
      - record: dz:archive_reach_bytes
        expr: >
          (max by (site, recorder) (dz_recorder_disk_free_bytes) + dz:archive_used_bytes)
          < max by (site, recorder) (dz_recorder_archive_budget_bytes)
          or max by (site, recorder) (dz_recorder_archive_budget_bytes)

      # The shortest measured retention of any feed, stretched by the room that is left, so that a
      # new archive's youth is not taken for pressure.
      - record: dz:retention_seconds
        expr: >
          min by (site, recorder) (dz_recorder_archive_retention_seconds > 0)
          * clamp_min(dz:archive_reach_bytes / dz:archive_used_bytes, 1)

      - record: dz:loader_lag:ratio
        expr: max by (site, recorder) (dz_loader_oldest_unloaded_age_seconds) / dz:retention_seconds

      - alert: DzLoaderDown
        expr: up{job="dz-loader"} == 0
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "The loader at {{ $labels.instance }} does not answer"
          runbook: docs/runbook.md#dzloaderdown

      - alert: DzLoaderLagging
        expr: dz:loader_lag:ratio > 0.5
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.site }}/{{ $labels.recorder }}: the loader is behind by {{ $value | humanizePercentage }} of the retention"
          runbook: docs/runbook.md#dzloaderlagging

      # A loader that was down for long counts these before its first scrape, which is no increase.
      - alert: DzObjectEvictedUnloaded
        expr: >
          increase(dz_loader_objects_skipped_total{reason="evicted"}[15m]) > 0
          or (dz_loader_objects_skipped_total{reason="evicted"} > 0
              unless dz_loader_objects_skipped_total{reason="evicted"} offset 15m)
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.site }}/{{ $labels.recorder }}: objects were evicted before they were loaded"
          runbook: docs/runbook.md#dzobjectevictedunloaded

      - alert: DzLoaderFailing
        expr: increase(dz_loader_errors_total{kind=~"sink|ledger|io"}[5m]) > 0
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.site }}/{{ $labels.recorder }}: the loader keeps failing ({{ $labels.kind }})"
          runbook: docs/runbook.md#dzloaderfailing

      - alert: DzObjectDamaged
        expr: increase(dz_loader_errors_total{kind=~"digest|manifest|replay|scope"}[15m]) > 0
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.site }}/{{ $labels.recorder }}: an object cannot be loaded ({{ $labels.kind }})"
          runbook: docs/runbook.md#dzobjectdamaged

      - alert: DzJudgingLagging
        expr: >
          max by (site, recorder) (dz_loader_conformance_oldest_unjudged_age_seconds)
          / dz:retention_seconds > 0.5
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.site }}/{{ $labels.recorder }}: conformance is behind by {{ $value | humanizePercentage }} of the retention"
          runbook: docs/runbook.md#dzjudginglagging

      # A failed attempt is made again, and shows as lag.
      - alert: DzNotJudged
        expr: increase(dz_loader_conformance_refused_total{reason!="failed"}[15m]) > 0
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.site }}/{{ $labels.recorder }}: some traffic was not judged for conformance ({{ $labels.reason }})"
          runbook: docs/runbook.md#dznotjudged
