# docs/operations.md says what to do about each. Series move between pods with the leader, so each rule drops the pod.
groups:
  - name: elasticjob
    rules:
      - alert: ElasticJobBelowMinimum
        expr: |
          max by (namespace, elasticjob) (elasticjob_job_nodes < elasticjob_job_min_nodes)
          and on (namespace, elasticjob) elasticjob_job_state{state=~"Pending|Recovering"}
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.elasticjob }} has not had its minimum of nodes for 10 minutes."
      - alert: ElasticJobNoProgress
        expr: |
          time() - max by (namespace, elasticjob) (elasticjob_job_last_step_timestamp_seconds) > 5 * 60
          and on (namespace, elasticjob) elasticjob_job_state{state="Running"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.elasticjob }} is running, but has taken no step for 20 minutes."
      - alert: ElasticJobHung
        expr: max by (namespace, elasticjob) (elasticjob_job_hung) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.elasticjob }} is hung. Its status.suspects says where."
      - alert: ElasticJobSlowNode
        expr: max by (namespace, elasticjob) (elasticjob_job_slow_ranks) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.elasticjob }} has waited for a slow rank for 10 minutes."
      - alert: ElasticJobRestartStorm
        expr: sum by (namespace, elasticjob) (increase(elasticjob_job_rounds_total[15m])) > 10
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.elasticjob }} started over 10 rounds in 15 minutes."
      - alert: ElasticJobNoLeader
        expr: absent(elasticjob_leader == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No operator replica leads, so no job can recover from a lost node.
