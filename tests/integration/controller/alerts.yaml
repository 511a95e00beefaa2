# For `promtool test rules`. Each series has one value a minute.
rule_files: [../../../charts/elasticjob/files/alerts.yaml]
tests:
  - name: below minimum, also across a change of leader, but not while suspended
    interval: 1m
    input_series:
      - {series: 'elasticjob_job_nodes{namespace="n", elasticjob="short", pod="a"}', values: 0x5 stale}
      - {series: 'elasticjob_job_min_nodes{namespace="n", elasticjob="short", pod="a"}', values: 2x5 stale}
      - {series: 'elasticjob_job_nodes{namespace="n", elasticjob="short", pod="b"}', values: _x6 0x6 2x5}
      - {series: 'elasticjob_job_min_nodes{namespace="n", elasticjob="short", pod="b"}', values: _x6 2x12}
      - {series: 'elasticjob_job_state{namespace="n", elasticjob="short", state="Recovering"}', values: 1x20}
      - {series: 'elasticjob_job_nodes{namespace="n", elasticjob="asleep"}', values: 0x20}
      - {series: 'elasticjob_job_min_nodes{namespace="n", elasticjob="asleep"}', values: 2x20}
      - {series: 'elasticjob_job_state{namespace="n", elasticjob="asleep", state="Suspended"}', values: 1x20}
    alert_rule_test:
      - {alertname: ElasticJobBelowMinimum, eval_time: 9m}
      - alertname: ElasticJobBelowMinimum
        eval_time: 11m
        exp_alerts:
          - exp_labels: {namespace: n, elasticjob: short, severity: warning}
            exp_annotations: {summary: n/short has not had its minimum of nodes for 10 minutes.}
      - {alertname: ElasticJobBelowMinimum, eval_time: 14m}

  - name: no progress, unless it steps or has ended
    interval: 1m
    input_series:
      - {series: 'elasticjob_job_last_step_timestamp_seconds{namespace="n", elasticjob="hung"}', values: 0x30}
      - {series: 'elasticjob_job_state{namespace="n", elasticjob="hung", state="Running"}', values: 1x30}
      - {series: 'elasticjob_job_last_step_timestamp_seconds{namespace="n", elasticjob="well"}', values: 0+60x30}
      - {series: 'elasticjob_job_state{namespace="n", elasticjob="well", state="Running"}', values: 1x30}
      - {series: 'elasticjob_job_last_step_timestamp_seconds{namespace="n", elasticjob="done"}', values: 0x30}
      - {series: 'elasticjob_job_state{namespace="n", elasticjob="done", state="Succeeded"}', values: 1x30}
    alert_rule_test:
      - {alertname: ElasticJobNoProgress, eval_time: 19m}
      - alertname: ElasticJobNoProgress
        eval_time: 22m
        exp_alerts:
          - exp_labels: {namespace: n, elasticjob: hung, severity: warning}
            exp_annotations: {summary: "n/hung is running, but has taken no step for 20 minutes."}

  - name: a hang and a slow node, unless they pass
    interval: 1m
    input_series:
      - {series: 'elasticjob_job_hung{namespace="n", elasticjob="ill"}', values: 1x15}
      - {series: 'elasticjob_job_slow_ranks{namespace="n", elasticjob="ill"}', values: 2x15}
      - {series: 'elasticjob_job_hung{namespace="n", elasticjob="well"}', values: 0x9 1 0x5}
      - {series: 'elasticjob_job_slow_ranks{namespace="n", elasticjob="well"}', values: 0x5 1x10}
    alert_rule_test:
      - alertname: ElasticJobHung
        eval_time: 11m
        exp_alerts:
          - exp_labels: {namespace: n, elasticjob: ill, severity: warning}
            exp_annotations: {summary: n/ill is hung. Its status.suspects says where.}
      - alertname: ElasticJobSlowNode
        eval_time: 11m
        exp_alerts:
          - exp_labels: {namespace: n, elasticjob: ill, severity: warning}
            exp_annotations: {summary: n/ill has waited for a slow rank for 10 minutes.}

  - name: a restart storm, but not an old job that a new leader reports for the first time
    interval: 1m
    input_series:
      - {series: 'elasticjob_job_rounds_total{namespace="n", elasticjob="stormy"}', values: 1+1x20}
      - {series: 'elasticjob_job_rounds_total{namespace="n", elasticjob="old", pod="a"}', values: 500x9 stale}
      - {series: 'elasticjob_job_rounds_total{namespace="n", elasticjob="old", pod="b"}', values: _x10 501x10}
    alert_rule_test:
      - {alertname: ElasticJobRestartStorm, eval_time: 5m}
      - alertname: ElasticJobRestartStorm
        eval_time: 16m
        exp_alerts:
          - exp_labels: {namespace: n, elasticjob: stormy, severity: warning}
            exp_annotations: {summary: n/stormy started over 10 rounds in 15 minutes.}

  - name: no leader, whether the replicas say so or are gone, but not during a failover
    interval: 1m
    input_series:
      - {series: 'elasticjob_leader{pod="a"}', values: 1 1 0 0 0 0 0 0 0 0 stale}
      - {series: 'elasticjob_leader{pod="b"}', values: 0 0 0 1 1 0 0 0 0 0 stale}
    alert_rule_test:
      - {alertname: ElasticJobNoLeader, eval_time: 2m}
      - alertname: ElasticJobNoLeader
        eval_time: 8m
        exp_alerts: &no-leader
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No operator replica leads, so no job can recover from a lost node."}
      - {alertname: ElasticJobNoLeader, eval_time: 20m, exp_alerts: *no-leader}
