# promtool test rules alerts.test.yml
# Each check lists every alert that is firing, so it also proves that the others are not.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: old totals and routine eviction fire nothing
    interval: 1m
    input_series:
      - {series: 'dz_recorder_capture_drops_handle_total{site="ams"}', values: 900x60}
      - {series: 'dz_recorder_capture_drops_total{site="ams"}', values: 900x60}
      - {series: 'dz_recorder_blind_seconds_total{site="ams"}', values: 900x60}
      - {series: 'dz_recorder_joined{site="ams"}', values: 1x60}
      - {series: 'dz_recorder_datagrams_total{site="ams"}', values: 0+100x60}
      - {series: 'dz_recorder_actor_restarts_total{site="ams"}', values: 3x60}
      - {series: 'dz_recorder_segments_evicted_total{site="ams"}', values: 0+1x60}
      - {series: 'dz_recorder_segments_evicted_unpublished_total{site="ams"}', values: 3x60}
      - {series: 'dz_recorder_inline_windows_evicted_total{site="ams"}', values: 3x60}
      - {series: 'dz_recorder_inline_windows_discarded_total{site="ams"}', values: 3x60}
      - {series: 'dz_loader_errors_total{site="ams", kind="sink"}', values: 3x60}
      - {series: 'dz_loader_errors_total{site="ams", kind="digest"}', values: 3x60}
      - {series: 'dz_loader_objects_skipped_total{site="ams", reason="evicted"}', values: 3x60}
      - {series: 'dz_loader_objects_skipped_total{site="ams", reason="already_loaded"}', values: 0+50x60}
    promql_expr_test:
      - eval_time: 50m
        expr: &firing count by (alertname, site) (ALERTS{alertstate="firing"})
        exp_samples: []

  - name: a process that stays down, but not one missed scrape
    interval: 1m
    input_series:
      - {series: 'up{job="dz-recorder"}', values: 1 0 1 0x9}
      - {series: 'up{job="dz-loader"}', values: 1 0 1 0x9}
      - {series: 'up{job="other"}', values: 0x12}
    promql_expr_test:
      - eval_time: 1m
        expr: *firing
        exp_samples: []
      - eval_time: 5m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="DzRecorderDown"}', value: 1}
      - eval_time: 9m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="DzRecorderDown"}', value: 1}
          - {labels: '{alertname="DzLoaderDown"}', value: 1}

  - name: loss in the host and in the feed, but not other traffic's drops
    interval: 1m
    input_series:
      - {series: 'dz_recorder_host_drops_total{site="ams", cause="host"}', values: 0x4 9x30}
      - {series: 'dz_recorder_host_drops_total{site="fra", cause="ip_discards"}', values: 0+50x35}
      - {series: 'dz_recorder_missing_datagrams_total{site="fra"}', values: 7x4 8x30}
      - {series: 'dz_recorder_host_drops_total{site="lon", cause="ip_discards"}', values: 0+50x35}
      - {series: 'dz_recorder_missing_datagrams_total{site="lon"}', values: 7x35}
      - {series: 'dz_recorder_corrupt_datagrams_total{site="nyc"}', values: 2x4 3x30}
      - {series: 'dz_recorder_unreadable_datagrams_total{reason="wrong_protocol", site="nyc"}', values: 2x4 3x30}
    promql_expr_test:
      - eval_time: 4m
        expr: *firing
        exp_samples: []
      - eval_time: 6m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="DzHostDropping", site="ams"}', value: 1}
          - {labels: '{alertname="DzHostDropping", site="fra"}', value: 1}
          - {labels: '{alertname="DzDatagramsMissing", site="fra"}', value: 1}
          - {labels: '{alertname="DzCorruptDatagrams", site="nyc"}', value: 1}
          - {labels: '{alertname="DzWrongProtocol", site="nyc"}', value: 1}
      - eval_time: 25m
        expr: *firing
        exp_samples: []

  - name: a place that is not watched, and one port of several that is silent
    interval: 1m
    input_series:
      - {series: 'dz_recorder_unwatched{site="ams", place="xdp"}', values: 1x15}
      - {series: 'dz_recorder_unwatched{site="fra", place="netfilter_ingress"}', values: 1x15}
      - {series: 'dz_recorder_port_receiving{site="lon", port_role="mktdata"}', values: 0x15}
      - {series: 'dz_recorder_port_receiving{site="lon", port_role="refdata"}', values: 1x15}
      - {series: 'dz_recorder_port_receiving{site="nyc", port_role="mktdata"}', values: 0x15}
      - {series: 'dz_recorder_port_receiving{site="nyc", port_role="refdata"}', values: 0x15}
    promql_expr_test:
      - eval_time: 4m
        expr: *firing
        exp_samples: []
      - eval_time: 11m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="DzHostUnwatched", site="ams"}', value: 1}
          - {labels: '{alertname="DzPortSilent", site="lon"}', value: 1}

  - name: restarts
    interval: 1m
    input_series:
      - {series: 'dz_recorder_start_timestamp_seconds{site="ams"}', values: 100x4 400x30}
      - {series: 'dz_recorder_actor_restarts_total{site="fra"}', values: 0x4 1x30}
    promql_expr_test:
      - eval_time: 4m
        expr: *firing
        exp_samples: []
      - eval_time: 6m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="DzRecorderRestarted", site="ams"}', value: 1}
          - {labels: '{alertname="DzActorRestarted", site="fra"}', value: 1}
      - eval_time: 25m
        expr: *firing
        exp_samples: []

  - name: a refused reload, until a later one succeeds
    interval: 1m
    input_series:
      - {series: 'dz_recorder_config_last_reload_successful{site="ams"}', values: 1x2 0x9 1x9}
    promql_expr_test:
      - eval_time: 10m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="DzReloadFailed", site="ams"}', value: 1}
      - eval_time: 15m
        expr: *firing
        exp_samples: []

  - name: one drop in either capture mode
    interval: 1m
    input_series:
      - {series: 'dz_recorder_capture_drops_handle_total{site="ams"}', values: 0x4 1x20}
      - {series: 'dz_recorder_capture_drops_total{site="ams", port_role="mktdata"}', values: 0x25}
      - {series: 'dz_recorder_capture_drops_handle_total{site="fra"}', values: 0x25}
      - {series: 'dz_recorder_capture_drops_total{site="fra", port_role="refdata"}', values: 0x4 1x20}
    promql_expr_test:
      - eval_time: 4m
        expr: *firing
        exp_samples: []
      - eval_time: 6m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="DzDroppingDatagrams", site="ams"}', value: 1}
          - {labels: '{alertname="DzDroppingDatagrams", site="fra"}', value: 1}
      - eval_time: 12m
        expr: *firing
        exp_samples: []

  - name: a ring over half full
    interval: 1m
    input_series:
      - {series: 'dz_recorder_ring_fill_ratio{site="ams"}', values: 0 0.6 0x9}
      - {series: 'dz_recorder_ring_fill_ratio{site="fra"}', values: 0.4x9}
    promql_expr_test:
      - eval_time: 2m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="DzRingFilling", site="ams"}', value: 1}

  - name: a tunnel that is down is not also silent, and leaves a ticket
    interval: 1m
    input_series:
      - {series: 'dz_recorder_joined{site="ams"}', values: 1 0x9 1x30}
      - {series: 'dz_recorder_blind_seconds_total{site="ams"}', values: 0+60x10 600x30}
      - {series: 'dz_recorder_datagrams_total{site="ams"}', values: 5x10 6+9x30}
    promql_expr_test:
      - eval_time: 9m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="DzFeedNotJoined", site="ams"}', value: 1}
      - eval_time: 13m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="DzFeedWasBlind", site="ams"}', value: 1}
      - eval_time: 30m
        expr: *firing
        exp_samples: []

  - name: a feed that never came, but not one quiet port
    interval: 1m
    input_series:
      - {series: 'dz_recorder_joined{site="ams"}', values: 1x9}
      - {series: 'dz_recorder_datagrams_total{site="ams", port_role="mktdata"}', values: 0x9}
      - {series: 'dz_recorder_joined{site="fra"}', values: 1x9}
      - {series: 'dz_recorder_datagrams_total{site="fra", port_role="mktdata"}', values: 0+2x9}
      - {series: 'dz_recorder_datagrams_total{site="fra", port_role="refdata"}', values: 0x9}
    promql_expr_test:
      - eval_time: 6m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="DzFeedSilent", site="ams"}', value: 1}

  - name: a device that drops, but not LLDP
    interval: 1m
    input_series:
      - {series: 'dz_recorder_interface_drops_total{site="ams"}', values: 0+600x9}
      - {series: 'dz_recorder_interface_drops_total{site="fra"}', values: 0+2x9}
    promql_expr_test:
      - eval_time: 6m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="DzInterfaceDropping", site="ams"}', value: 1}

  - name: a disk that fails, and the backlog that follows
    interval: 1m
    input_series:
      - {series: 'dz_recorder_writable{site="ams"}', values: 1 0x30}
      - {series: 'dz_recorder_archive_segments_unpublished{site="ams"}', values: 0+1x30}
      - {series: 'dz_recorder_segments_evicted_unpublished_total{site="ams"}', values: 0x19 1x10}
      - {series: 'dz_recorder_writable{site="fra"}', values: 1 0 1x30}
      - {series: 'dz_recorder_archive_segments_unpublished{site="fra"}', values: 1x30}
    promql_expr_test:
      - eval_time: 3m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="DzCannotWrite", site="ams"}', value: 1}
      - eval_time: 22m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="DzCannotWrite", site="ams"}', value: 1}
          - {labels: '{alertname="DzPublicationBehind", site="ams"}', value: 1}
          - {labels: '{alertname="DzSegmentEvictedUnpublished", site="ams"}', value: 1}

  - name: a spool that ages, fills and overflows
    interval: 1m
    input_series:
      - {series: 'dz_recorder_inline_oldest_unposted_age_seconds{site="ams"}', values: 0+60x45}
      - {series: 'dz_recorder_inline_spool_bytes{site="ams"}', values: 0+25x40 1000x5}
      - {series: 'dz_recorder_inline_spool_budget_bytes{site="ams"}', values: 1000x45}
      - {series: 'dz_recorder_inline_windows_evicted_total{site="ams"}', values: 0x40 1+1x5}
      - {series: 'dz_recorder_inline_windows_discarded_total{site="ams"}', values: 0x45}
    promql_expr_test:
      - eval_time: 5m
        expr: *firing
        exp_samples: []
      - eval_time: 15m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="DzSpoolNotDraining", site="ams"}', value: 1}
      - eval_time: 25m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="DzSpoolNotDraining", site="ams"}', value: 1}
          - {labels: '{alertname="DzSpoolFilling", site="ams"}', value: 1}
      - eval_time: 43m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="DzSpoolNotDraining", site="ams"}', value: 1}
          - {labels: '{alertname="DzSpoolFilling", site="ams"}', value: 1}
          - {labels: '{alertname="DzWindowLost", site="ams"}', value: 1}

  - name: the same lag matters with a short retention, and not with a long one
    interval: 1m
    input_series:
      - {series: 'dz_recorder_archive_retention_seconds{site="ams", feed="a"}', values: 3600x30}
      - {series: 'dz_recorder_archive_retention_seconds{site="ams", feed="empty"}', values: 0x30}
      - {series: 'dz_recorder_archive_disk_bytes{site="ams", feed="a"}', values: 1000x30}
      - {series: 'dz_recorder_archive_budget_bytes{site="ams"}', values: 1000x30}
      - {series: 'dz_recorder_disk_free_bytes{site="ams"}', values: 9000x30}
      - {series: 'dz_loader_oldest_unloaded_age_seconds{site="ams"}', values: 2000x30}
      - {series: 'dz_recorder_archive_retention_seconds{site="fra", feed="a"}', values: 86400x30}
      - {series: 'dz_recorder_archive_retention_seconds{site="fra", feed="empty"}', values: 0x30}
      - {series: 'dz_recorder_archive_disk_bytes{site="fra", feed="a"}', values: 1000x30}
      - {series: 'dz_recorder_archive_budget_bytes{site="fra"}', values: 1000x30}
      - {series: 'dz_recorder_disk_free_bytes{site="fra"}', values: 9000x30}
      - {series: 'dz_loader_oldest_unloaded_age_seconds{site="fra"}', values: 2000x30}
    promql_expr_test:
      - eval_time: 10m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="DzLoaderLagging", site="ams"}', value: 1}

  - name: a young archive has room, unless its disk is smaller than its budget
    interval: 1m
    input_series:
      - {series: 'dz_recorder_archive_retention_seconds{site="ams", feed="a"}', values: 60+60x30}
      - {series: 'dz_recorder_archive_retention_seconds{site="ams", feed="empty"}', values: 0x30}
      - {series: 'dz_recorder_archive_disk_bytes{site="ams", feed="a"}', values: 10x30}
      - {series: 'dz_recorder_archive_budget_bytes{site="ams"}', values: 1000x30}
      - {series: 'dz_recorder_disk_free_bytes{site="ams"}', values: 9000x30}
      - {series: 'dz_loader_oldest_unloaded_age_seconds{site="ams"}', values: 60+60x30}
      - {series: 'dz_recorder_archive_retention_seconds{site="fra", feed="a"}', values: 60+60x30}
      - {series: 'dz_recorder_archive_retention_seconds{site="fra", feed="empty"}', values: 0x30}
      - {series: 'dz_recorder_archive_disk_bytes{site="fra", feed="a"}', values: 10x30}
      - {series: 'dz_recorder_archive_budget_bytes{site="fra"}', values: 1000x30}
      - {series: 'dz_recorder_disk_free_bytes{site="fra"}', values: 2x30}
      - {series: 'dz_loader_oldest_unloaded_age_seconds{site="fra"}', values: 60+60x30}
    promql_expr_test:
      - eval_time: 10m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="DzLoaderLagging", site="fra"}', value: 1}

  - name: one object evicted unloaded, also while the loader was down
    interval: 1m
    input_series:
      - {series: 'dz_loader_objects_skipped_total{site="ams", reason="evicted"}', values: 0x29 1x40}
      - {series: 'dz_loader_objects_skipped_total{site="fra", reason="evicted"}', values: 0 _x29 4x40}
    promql_expr_test:
      - eval_time: 29m
        expr: *firing
        exp_samples: []
      - eval_time: 32m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="DzObjectEvictedUnloaded", site="ams"}', value: 1}
          - {labels: '{alertname="DzObjectEvictedUnloaded", site="fra"}', value: 1}
      - eval_time: 50m
        expr: *firing
        exp_samples: []

  - name: a store that stays down, but not one failed post; one damaged object
    interval: 1m
    input_series:
      - {series: 'dz_loader_errors_total{site="ams", kind="sink"}', values: 0+2x20}
      - {series: 'dz_loader_errors_total{site="fra", kind="sink"}', values: 0 1x20}
      - {series: 'dz_loader_errors_total{site="fra", kind="digest"}', values: 0x9 1x10}
    promql_expr_test:
      - eval_time: 5m
        expr: *firing
        exp_samples: []
      - eval_time: 13m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="DzLoaderFailing", site="ams"}', value: 1}
          - {labels: '{alertname="DzObjectDamaged", site="fra"}', value: 1}

  - name: judging that lags and then misses an object, but not one that has to try again
    interval: 1m
    input_series:
      - {series: 'dz_recorder_archive_retention_seconds{site="ams"}', values: 3600x70}
      - {series: 'dz_recorder_archive_disk_bytes{site="ams"}', values: 1000x70}
      - {series: 'dz_recorder_archive_budget_bytes{site="ams"}', values: 1000x70}
      - {series: 'dz_loader_conformance_oldest_unjudged_age_seconds{site="ams"}', values: 0+60x60 3600x10}
      - {series: 'dz_loader_conformance_refused_total{site="ams", reason="failed"}', values: 0+1x70}
      - {series: 'dz_loader_conformance_refused_total{site="ams", reason="evicted"}', values: 0x60 1x10}
    promql_expr_test:
      - eval_time: 30m
        expr: *firing
        exp_samples: []
      - eval_time: 65m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="DzJudgingLagging", site="ams"}', value: 1}
          - {labels: '{alertname="DzNotJudged", site="ams"}', value: 1}
