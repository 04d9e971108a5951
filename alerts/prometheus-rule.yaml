# Written by `python -m alerts.generate` in stormwatch's repository.
# kube-prometheus-stack loads only what is labelled with its Helm release: set `release` to yours.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: stormwatch
  labels:
    release: kube-prometheus-stack
spec:
  groups:
  - name: stormwatch-pages
    interval: 5s
    rules:
    - alert: StormwatchAmplification
      expr: |-
        max without (job, instance, namespace, pod, container, endpoint, service, node, pod_template_hash, controller_revision_hash, statefulset_kubernetes_io_pod_name, kubernetes_namespace, kubernetes_pod_name) (
          last_over_time(stormwatch_page_active{alertname="StormwatchAmplification"}[15m])
        ) == 1
      annotations:
        summary: |-
          {{ if eq $labels.site "stormwatch-drill" }}[DRILL] {{ end }}{{ $labels.service_name -}}
          {{ with $labels.target }} → {{ . }}{{ end -}}
          {{ with $labels.model }} ({{ . }}){{ end -}}
          {{ with $labels.route }} {{ . }}{{ end -}}
          {{ if or $labels.environment $labels.site }} in {{ $labels.environment -}}
          {{ if and $labels.environment $labels.site }}/{{ end }}{{ $labels.site }}{{ end }}: {{ with printf `max(last_over_time(stormwatch_page_amplification_ratio{incident_id=%q, severity=%q, switch_id=%q}[15m]))` $labels.incident_id $labels.severity $labels.switch_id | query -}}
          {{ with first . -}}
          {{ if lt .Value 2.0 }}{{ printf "%.2f" .Value }}{{ else }}{{ printf "%.1f" .Value }}{{ end }}×{{ end }}{{ else }}unknown{{ end }} load from retries{{ with printf `100 * max(last_over_time(stormwatch_page_error_ratio{incident_id=%q, severity=%q, switch_id=%q}[15m]))` $labels.incident_id $labels.severity $labels.switch_id | query -}}
          {{ with first . }}; errors {{ if lt .Value 1.0 }}still {{ end -}}
          {{ if and (gt .Value 0.0) (lt .Value 9.95) }}{{ printf "%.1f" .Value }}{{ else }}{{ printf "%.0f" .Value }}{{ end }}%{{ end }}{{ end }}
        description: |-
          {{ with printf `last_over_time(stormwatch_page_description_info{incident_id=%q, severity=%q, switch_id=%q}[15m])` $labels.incident_id $labels.severity $labels.switch_id | query -}}
          {{ with first . }}{{ .Labels.description }}{{ end }}{{ else }}Retries are multiplying the load on the target. Open the link to see the storm and its kill switch.{{ end }}
        url: |-
          {{ with printf `last_over_time(stormwatch_hub_info[1d]) and on (job, instance) last_over_time(stormwatch_page_active{incident_id=%q}[15m])` $labels.incident_id | query -}}
          {{ with first . }}{{ .Labels.url }}{{ end }}{{ else }}http://127.0.0.1:9310{{ end }}/{{ with $labels.storm_id }}storms/{{ . }}{{ end }}
        runbook_url: |-
          {{ with printf `last_over_time(stormwatch_hub_info[1d]) and on (job, instance) last_over_time(stormwatch_page_active{incident_id=%q}[15m])` $labels.incident_id | query -}}
          {{ with first . }}{{ .Labels.url }}{{ end }}{{ else }}http://127.0.0.1:9310{{ end }}/runbooks/StormwatchAmplification{{ if eq $labels.site "stormwatch-drill" }}?drill=true{{ end }}
    - alert: StormwatchRateLimit
      expr: |-
        max without (job, instance, namespace, pod, container, endpoint, service, node, pod_template_hash, controller_revision_hash, statefulset_kubernetes_io_pod_name, kubernetes_namespace, kubernetes_pod_name) (
          last_over_time(stormwatch_page_active{alertname="StormwatchRateLimit"}[15m])
        ) == 1
      annotations:
        summary: |-
          {{ if eq $labels.site "stormwatch-drill" }}[DRILL] {{ end }}{{ $labels.service_name -}}
          {{ with $labels.target }} → {{ . }}{{ end -}}
          {{ with $labels.model }} ({{ . }}){{ end -}}
          {{ with $labels.route }} {{ . }}{{ end -}}
          {{ if or $labels.environment $labels.site }} in {{ $labels.environment -}}
          {{ if and $labels.environment $labels.site }}/{{ end }}{{ $labels.site }}{{ end }}: {{ with printf `100 * max(last_over_time(stormwatch_page_rate_limited_ratio{incident_id=%q, severity=%q, switch_id=%q}[15m]))` $labels.incident_id $labels.severity $labels.switch_id | query -}}
          {{ with first . -}}
          {{ if and (gt .Value 0.0) (lt .Value 9.95) }}{{ printf "%.1f" .Value }}{{ else }}{{ printf "%.0f" .Value }}{{ end }}%{{ end }}{{ else }}unknown{{ end }} of attempts get 429{{ with printf `100 * max(last_over_time(stormwatch_page_error_ratio{incident_id=%q, severity=%q, switch_id=%q}[15m]))` $labels.incident_id $labels.severity $labels.switch_id | query -}}
          {{ with first . }}; errors {{ if lt .Value 1.0 }}still {{ end -}}
          {{ if and (gt .Value 0.0) (lt .Value 9.95) }}{{ printf "%.1f" .Value }}{{ else }}{{ printf "%.0f" .Value }}{{ end }}%{{ end }}{{ end }}
        description: |-
          {{ with printf `last_over_time(stormwatch_page_description_info{incident_id=%q, severity=%q, switch_id=%q}[15m])` $labels.incident_id $labels.severity $labels.switch_id | query -}}
          {{ with first . }}{{ .Labels.description }}{{ end }}{{ else }}The target is rate limiting, and the calls are not failing over. Open the link to see the storm.{{ end }}
        url: |-
          {{ with printf `last_over_time(stormwatch_hub_info[1d]) and on (job, instance) last_over_time(stormwatch_page_active{incident_id=%q}[15m])` $labels.incident_id | query -}}
          {{ with first . }}{{ .Labels.url }}{{ end }}{{ else }}http://127.0.0.1:9310{{ end }}/{{ with $labels.storm_id }}storms/{{ . }}{{ end }}
        runbook_url: |-
          {{ with printf `last_over_time(stormwatch_hub_info[1d]) and on (job, instance) last_over_time(stormwatch_page_active{incident_id=%q}[15m])` $labels.incident_id | query -}}
          {{ with first . }}{{ .Labels.url }}{{ end }}{{ else }}http://127.0.0.1:9310{{ end }}/runbooks/StormwatchRateLimit{{ if eq $labels.site "stormwatch-drill" }}?drill=true{{ end }}
    - alert: StormwatchClientLoop
      expr: |-
        max without (job, instance, namespace, pod, container, endpoint, service, node, pod_template_hash, controller_revision_hash, statefulset_kubernetes_io_pod_name, kubernetes_namespace, kubernetes_pod_name) (
          last_over_time(stormwatch_page_active{alertname="StormwatchClientLoop"}[15m])
        ) == 1
      annotations:
        summary: |-
          {{ if eq $labels.site "stormwatch-drill" }}[DRILL] {{ end }}{{ $labels.service_name -}}
          {{ with $labels.target }} → {{ . }}{{ end -}}
          {{ with $labels.model }} ({{ . }}){{ end -}}
          {{ with $labels.route }} {{ . }}{{ end -}}
          {{ if or $labels.environment $labels.site }} in {{ $labels.environment -}}
          {{ if and $labels.environment $labels.site }}/{{ end }}{{ $labels.site }}{{ end }}: {{ with printf `max(last_over_time(stormwatch_page_amplification_ratio{incident_id=%q, severity=%q, switch_id=%q}[15m]))` $labels.incident_id $labels.severity $labels.switch_id | query -}}
          {{ with first . -}}
          {{ if lt .Value 2.0 }}{{ printf "%.2f" .Value }}{{ else }}{{ printf "%.1f" .Value }}{{ end }}×{{ end }}{{ else }}unknown{{ end }} load from {{ or $labels.client "callers" }} repeating failed requests{{ with printf `100 * max(last_over_time(stormwatch_page_error_ratio{incident_id=%q, severity=%q, switch_id=%q}[15m]))` $labels.incident_id $labels.severity $labels.switch_id | query -}}
          {{ with first . }}; errors {{ if lt .Value 1.0 }}still {{ end -}}
          {{ if and (gt .Value 0.0) (lt .Value 9.95) }}{{ printf "%.1f" .Value }}{{ else }}{{ printf "%.0f" .Value }}{{ end }}%{{ end }}{{ end }}
        description: |-
          {{ with printf `last_over_time(stormwatch_page_description_info{incident_id=%q, severity=%q, switch_id=%q}[15m])` $labels.incident_id $labels.severity $labels.switch_id | query -}}
          {{ with first . }}{{ .Labels.description }}{{ end }}{{ else }}Callers are repeating failed requests at this service. Open the link to see the storm and its kill switch.{{ end }}
        url: |-
          {{ with printf `last_over_time(stormwatch_hub_info[1d]) and on (job, instance) last_over_time(stormwatch_page_active{incident_id=%q}[15m])` $labels.incident_id | query -}}
          {{ with first . }}{{ .Labels.url }}{{ end }}{{ else }}http://127.0.0.1:9310{{ end }}/{{ with $labels.storm_id }}storms/{{ . }}{{ end }}
        runbook_url: |-
          {{ with printf `last_over_time(stormwatch_hub_info[1d]) and on (job, instance) last_over_time(stormwatch_page_active{incident_id=%q}[15m])` $labels.incident_id | query -}}
          {{ with first . }}{{ .Labels.url }}{{ end }}{{ else }}http://127.0.0.1:9310{{ end }}/runbooks/StormwatchClientLoop{{ if eq $labels.site "stormwatch-drill" }}?drill=true{{ end }}
    - alert: StormwatchBreakerFlap
      expr: |-
        max without (job, instance, namespace, pod, container, endpoint, service, node, pod_template_hash, controller_revision_hash, statefulset_kubernetes_io_pod_name, kubernetes_namespace, kubernetes_pod_name) (
          last_over_time(stormwatch_page_active{alertname="StormwatchBreakerFlap"}[15m])
        ) == 1
      annotations:
        summary: |-
          {{ if eq $labels.site "stormwatch-drill" }}[DRILL] {{ end }}{{ $labels.service_name -}}
          {{ with $labels.target }} → {{ . }}{{ end -}}
          {{ with $labels.model }} ({{ . }}){{ end -}}
          {{ with $labels.route }} {{ . }}{{ end -}}
          {{ if or $labels.environment $labels.site }} in {{ $labels.environment -}}
          {{ if and $labels.environment $labels.site }}/{{ end }}{{ $labels.site }}{{ end }}: breaker reopened {{ with printf `max(last_over_time(stormwatch_page_breaker_flaps{incident_id=%q, severity=%q, switch_id=%q}[15m]))` $labels.incident_id $labels.severity $labels.switch_id | query -}}
          {{ with first . }}{{ .Value }} time{{ if ne .Value 1.0 }}s{{ end }}{{ end }}{{ else }}several times{{ end }} in 10 minutes{{ with printf `100 * max(last_over_time(stormwatch_page_error_ratio{incident_id=%q, severity=%q, switch_id=%q}[15m]))` $labels.incident_id $labels.severity $labels.switch_id | query -}}
          {{ with first . }}; errors {{ if lt .Value 1.0 }}still {{ end -}}
          {{ if and (gt .Value 0.0) (lt .Value 9.95) }}{{ printf "%.1f" .Value }}{{ else }}{{ printf "%.0f" .Value }}{{ end }}%{{ end }}{{ end }}
        description: |-
          {{ with printf `last_over_time(stormwatch_page_description_info{incident_id=%q, severity=%q, switch_id=%q}[15m])` $labels.incident_id $labels.severity $labels.switch_id | query -}}
          {{ with first . }}{{ .Labels.description }}{{ end }}{{ else }}The target fails again each time its traffic comes back. Open the link to see the storm.{{ end }}
        url: |-
          {{ with printf `last_over_time(stormwatch_hub_info[1d]) and on (job, instance) last_over_time(stormwatch_page_active{incident_id=%q}[15m])` $labels.incident_id | query -}}
          {{ with first . }}{{ .Labels.url }}{{ end }}{{ else }}http://127.0.0.1:9310{{ end }}/{{ with $labels.storm_id }}storms/{{ . }}{{ end }}
        runbook_url: |-
          {{ with printf `last_over_time(stormwatch_hub_info[1d]) and on (job, instance) last_over_time(stormwatch_page_active{incident_id=%q}[15m])` $labels.incident_id | query -}}
          {{ with first . }}{{ .Labels.url }}{{ end }}{{ else }}http://127.0.0.1:9310{{ end }}/runbooks/StormwatchBreakerFlap{{ if eq $labels.site "stormwatch-drill" }}?drill=true{{ end }}
    - alert: StormwatchOutage
      expr: |-
        max without (job, instance, namespace, pod, container, endpoint, service, node, pod_template_hash, controller_revision_hash, statefulset_kubernetes_io_pod_name, kubernetes_namespace, kubernetes_pod_name) (
          last_over_time(stormwatch_page_active{alertname="StormwatchOutage"}[15m])
        ) == 1
      annotations:
        summary: |-
          {{ if eq $labels.site "stormwatch-drill" }}[DRILL] {{ end }}{{ $labels.service_name -}}
          {{ with $labels.target }} → {{ . }}{{ end -}}
          {{ with $labels.model }} ({{ . }}){{ end -}}
          {{ with $labels.route }} {{ . }}{{ end -}}
          {{ if or $labels.environment $labels.site }} in {{ $labels.environment -}}
          {{ if and $labels.environment $labels.site }}/{{ end }}{{ $labels.site }}{{ end }}: {{ with printf `100 * max(last_over_time(stormwatch_page_refused_ratio{incident_id=%q, severity=%q, switch_id=%q}[15m]))` $labels.incident_id $labels.severity $labels.switch_id | query -}}
          {{ with first . -}}
          {{ if and (gt .Value 0.0) (lt .Value 9.95) }}{{ printf "%.1f" .Value }}{{ else }}{{ printf "%.0f" .Value }}{{ end }}% of calls are refused by a limit, a breaker or a switch{{ end }}{{ else }}a circuit breaker stays open{{ end -}}
          {{ with printf `100 * max(last_over_time(stormwatch_page_error_ratio{incident_id=%q, severity=%q, switch_id=%q}[15m]))` $labels.incident_id $labels.severity $labels.switch_id | query -}}
          {{ with first . }}; errors {{ if lt .Value 1.0 }}still {{ end -}}
          {{ if and (gt .Value 0.0) (lt .Value 9.95) }}{{ printf "%.1f" .Value }}{{ else }}{{ printf "%.0f" .Value }}{{ end }}%{{ end }}{{ end }}
        description: |-
          {{ with printf `last_over_time(stormwatch_page_description_info{incident_id=%q, severity=%q, switch_id=%q}[15m])` $labels.incident_id $labels.severity $labels.switch_id | query -}}
          {{ with first . }}{{ .Labels.description }}{{ end }}{{ else }}The caller's own protection holds back the load, but the calls that it refuses fail. Open the link.{{ end }}
        url: |-
          {{ with printf `last_over_time(stormwatch_hub_info[1d]) and on (job, instance) last_over_time(stormwatch_page_active{incident_id=%q}[15m])` $labels.incident_id | query -}}
          {{ with first . }}{{ .Labels.url }}{{ end }}{{ else }}http://127.0.0.1:9310{{ end }}/{{ with $labels.storm_id }}storms/{{ . }}{{ end }}
        runbook_url: |-
          {{ with printf `last_over_time(stormwatch_hub_info[1d]) and on (job, instance) last_over_time(stormwatch_page_active{incident_id=%q}[15m])` $labels.incident_id | query -}}
          {{ with first . }}{{ .Labels.url }}{{ end }}{{ else }}http://127.0.0.1:9310{{ end }}/runbooks/StormwatchOutage{{ if eq $labels.site "stormwatch-drill" }}?drill=true{{ end }}
    - alert: StormwatchSwitchExpiring
      expr: |-
        max without (job, instance, namespace, pod, container, endpoint, service, node, pod_template_hash, controller_revision_hash, statefulset_kubernetes_io_pod_name, kubernetes_namespace, kubernetes_pod_name) (
          last_over_time(stormwatch_page_active{alertname="StormwatchSwitchExpiring"}[15m])
        ) == 1
      annotations:
        summary: |-
          {{ if eq $labels.site "stormwatch-drill" }}[DRILL] {{ end }}{{ $labels.service_name -}}
          {{ with $labels.target }} → {{ . }}{{ end -}}
          {{ with $labels.model }} ({{ . }}){{ end -}}
          {{ with $labels.route }} {{ . }}{{ end -}}
          {{ if or $labels.environment $labels.site }} in {{ $labels.environment -}}
          {{ if and $labels.environment $labels.site }}/{{ end }}{{ $labels.site }}{{ end }}: the switch holding this storm {{ with printf `round(max(last_over_time(stormwatch_switch_expiry_timestamp_seconds{switch_id=%q}[15m])) - time()) > 0` $labels.switch_id | query -}}
          {{ with first . }}expires in {{ humanizeDuration .Value }}{{ end }}{{ else }}has expired{{ end }}
        description: When it expires, retries return even if the target is failing. Extend or release {{ $labels.switch_id
          }}.
        url: |-
          {{ with printf `last_over_time(stormwatch_hub_info[1d]) and on (job, instance) last_over_time(stormwatch_page_active{incident_id=%q}[15m])` $labels.incident_id | query -}}
          {{ with first . }}{{ .Labels.url }}{{ end }}{{ else }}http://127.0.0.1:9310{{ end }}/{{ with $labels.storm_id }}storms/{{ . }}{{ end }}
        runbook_url: |-
          {{ with printf `last_over_time(stormwatch_hub_info[1d]) and on (job, instance) last_over_time(stormwatch_page_active{incident_id=%q}[15m])` $labels.incident_id | query -}}
          {{ with first . }}{{ .Labels.url }}{{ end }}{{ else }}http://127.0.0.1:9310{{ end }}/runbooks/StormwatchSwitchExpiring{{ if eq $labels.site "stormwatch-drill" }}?drill=true{{ end }}
  - name: stormwatch-warnings
    interval: 30s
    rules:
    - alert: StormwatchSwitchLeftOn
      expr: |-
        time() - max without (job, instance, namespace, pod, container, endpoint, service, node, pod_template_hash, controller_revision_hash, statefulset_kubernetes_io_pod_name, kubernetes_namespace, kubernetes_pod_name) (
          stormwatch_switch_created_timestamp_seconds
        ) > 14400
        unless on (switch_id) stormwatch_switch_silenced
      for: 1m
      labels:
        severity: warning
      annotations:
        summary: Switch {{ $labels.switch_id }} ({{ $labels.level }} on {{ $labels.service_name }} → {{ $labels.target }})
          has been on for {{ humanizeDuration $value }}
        description: While it is on, failures that a retry would hide reach users. Release it, or fix what it is holding back.
        url: |-
          {{ with query `stormwatch_hub_info or (last_over_time(stormwatch_hub_info[1d]) unless on () stormwatch_hub_info)` -}}
          {{ with first . }}{{ .Labels.url }}{{ end }}{{ else }}http://127.0.0.1:9310{{ end }}/
        runbook_url: |-
          {{ with query `stormwatch_hub_info or (last_over_time(stormwatch_hub_info[1d]) unless on () stormwatch_hub_info)` -}}
          {{ with first . }}{{ .Labels.url }}{{ end }}{{ else }}http://127.0.0.1:9310{{ end }}/runbooks/StormwatchSwitchLeftOn
    - alert: StormwatchSwitchNotEnforced
      expr: |-
        sum without (state) (max without (job, instance, namespace, pod, container, endpoint, service, node, pod_template_hash, controller_revision_hash, statefulset_kubernetes_io_pod_name, kubernetes_namespace, kubernetes_pod_name) (
          stormwatch_switch_enforcers{state="enforcing"}
        )) < clamp_min(sum without (state) (max without (job, instance, namespace, pod, container, endpoint, service, node, pod_template_hash, controller_revision_hash, statefulset_kubernetes_io_pod_name, kubernetes_namespace, kubernetes_pod_name) (
          stormwatch_switch_enforcers
        )), 1)
        unless on (switch_id) stormwatch_switch_silenced
      for: 2m
      labels:
        severity: warning
      annotations:
        summary: |-
          Switch {{ $labels.switch_id }} ({{ $labels.level }} on {{ $labels.service_name }} → {{ $labels.target }}) is enforced by {{ $value }} of {{ with printf `sum(max by (state) (stormwatch_switch_enforcers{switch_id=%q}))` $labels.switch_id | query -}}
          {{ with first . }}{{ .Value }}{{ end }}{{ end }} processes
        description: Any process that is not applying the switch still retries. Run `stormwatch switch list` to see why.
        url: |-
          {{ with query `stormwatch_hub_info or (last_over_time(stormwatch_hub_info[1d]) unless on () stormwatch_hub_info)` -}}
          {{ with first . }}{{ .Labels.url }}{{ end }}{{ else }}http://127.0.0.1:9310{{ end }}/
        runbook_url: |-
          {{ with query `stormwatch_hub_info or (last_over_time(stormwatch_hub_info[1d]) unless on () stormwatch_hub_info)` -}}
          {{ with first . }}{{ .Labels.url }}{{ end }}{{ else }}http://127.0.0.1:9310{{ end }}/runbooks/StormwatchSwitchNotEnforced
    - alert: StormwatchSourceSilent
      expr: |-
        time() - max without (job, instance, namespace, pod, container, endpoint, service, node, pod_template_hash, controller_revision_hash, statefulset_kubernetes_io_pod_name, kubernetes_namespace, kubernetes_pod_name) (
          max_over_time(stormwatch_source_heard_timestamp_seconds[1h])
        ) > 300
        # It reported for most of the last two hours, so it is not a short-lived job.
        and count_over_time((time() - max without (job, instance, namespace, pod, container, endpoint, service, node, pod_template_hash, controller_revision_hash, statefulset_kubernetes_io_pod_name, kubernetes_namespace, kubernetes_pod_name) (
          stormwatch_source_heard_timestamp_seconds
        ) < 120)[2h:1m]) > 60
        and on () stormwatch_detector_lag_seconds < 30
        unless on (environment, site, service_name) stormwatch_service_silenced
      for: 1m
      labels:
        severity: warning
      annotations:
        summary: |-
          {{ or $labels.service_name "(no service)" -}}
          {{ if or $labels.environment $labels.site }} in {{ $labels.environment -}}
          {{ if and $labels.environment $labels.site }}/{{ end }}{{ $labels.site }}{{ end }}: nothing from its {{ $labels.kind }} source for {{ humanizeDuration $value }}
        description: A storm there would not be seen. The service may be down, or only unable to reach the hub.
        url: |-
          {{ with query `stormwatch_hub_info or (last_over_time(stormwatch_hub_info[1d]) unless on () stormwatch_hub_info)` -}}
          {{ with first . }}{{ .Labels.url }}{{ end }}{{ else }}http://127.0.0.1:9310{{ end }}/
        runbook_url: |-
          {{ with query `stormwatch_hub_info or (last_over_time(stormwatch_hub_info[1d]) unless on () stormwatch_hub_info)` -}}
          {{ with first . }}{{ .Labels.url }}{{ end }}{{ else }}http://127.0.0.1:9310{{ end }}/runbooks/StormwatchSourceSilent
    - alert: StormwatchDown
      expr: absent(stormwatch_detector_lag_seconds < 30)
      for: 2m
      labels:
        severity: warning
      annotations:
        summary: |-
          No stormwatch hub has been detecting for {{ with query `round(time() - max(max_over_time(timestamp(stormwatch_detector_lag_seconds < 30)[1d:1m])), 60)` -}}
          {{ with first . }}{{ humanizeDuration .Value }}{{ end }}{{ else }}a day, or ever{{ end }}
        description: No storm will page, and no switch can be turned on. Switches that are on stay on until they expire. Look
          at the target's error in Prometheus (401 is a bad token), then at the hub's /healthz and its log.
        url: |-
          {{ with query `stormwatch_hub_info or (last_over_time(stormwatch_hub_info[1d]) unless on () stormwatch_hub_info)` -}}
          {{ with first . }}{{ .Labels.url }}{{ end }}{{ else }}http://127.0.0.1:9310{{ end }}/
        runbook_url: |-
          {{ with query `stormwatch_hub_info or (last_over_time(stormwatch_hub_info[1d]) unless on () stormwatch_hub_info)` -}}
          {{ with first . }}{{ .Labels.url }}{{ end }}{{ else }}http://127.0.0.1:9310{{ end }}/runbooks/StormwatchDown
    - alert: StormwatchPagesUndelivered
      expr: |-
        max without (job, instance, namespace, pod, container, endpoint, service, node, pod_template_hash, controller_revision_hash, statefulset_kubernetes_io_pod_name, kubernetes_namespace, kubernetes_pod_name) (
          stormwatch_notifications_pending
        ) > 0
      for: 2m
      labels:
        severity: warning
      annotations:
        summary: Receiver {{ $labels.receiver }} has not taken {{ $value }} of the hub's notifications
        description: Someone may not have been paged. Run `stormwatch status`, then read the hub's log for the cause.
        url: |-
          {{ with query `stormwatch_hub_info or (last_over_time(stormwatch_hub_info[1d]) unless on () stormwatch_hub_info)` -}}
          {{ with first . }}{{ .Labels.url }}{{ end }}{{ else }}http://127.0.0.1:9310{{ end }}/
        runbook_url: |-
          {{ with query `stormwatch_hub_info or (last_over_time(stormwatch_hub_info[1d]) unless on () stormwatch_hub_info)` -}}
          {{ with first . }}{{ .Labels.url }}{{ end }}{{ else }}http://127.0.0.1:9310{{ end }}/runbooks/StormwatchPagesUndelivered
    - alert: StormwatchInputLost
      expr: |-
        round(sum(max by (job) (increase(stormwatch_input_dropped_total[10m])))) > 0
        or round(sum(max by (job) (increase(stormwatch_input_unparsed_total[10m]))))
          > 0.05 * sum(max by (job) (increase(stormwatch_input_records_total[10m])))
      for: 15m
      labels:
        severity: warning
      annotations:
        summary: stormwatch lost {{ $value }} records in 10 minutes
        description: A storm may be missed, because counts are being dropped or cannot be read. Open the hub's Sources page.
        url: |-
          {{ with query `stormwatch_hub_info or (last_over_time(stormwatch_hub_info[1d]) unless on () stormwatch_hub_info)` -}}
          {{ with first . }}{{ .Labels.url }}{{ end }}{{ else }}http://127.0.0.1:9310{{ end }}/
        runbook_url: |-
          {{ with query `stormwatch_hub_info or (last_over_time(stormwatch_hub_info[1d]) unless on () stormwatch_hub_info)` -}}
          {{ with first . }}{{ .Labels.url }}{{ end }}{{ else }}http://127.0.0.1:9310{{ end }}/runbooks/StormwatchInputLost
  - name: stormwatch-quotas
    interval: 5s
    rules:
    - alert: StormwatchQuotaLow
      expr: |-
        max without (job, instance, namespace, pod, container, endpoint, service, node, pod_template_hash, controller_revision_hash, statefulset_kubernetes_io_pod_name, kubernetes_namespace, kubernetes_pod_name) (
          stormwatch_quota_remaining_ratio and stormwatch_quota_low == 1
        )
        unless on (environment, site, service_name, target, model) stormwatch_edge_silenced
      for: 0s
      labels:
        severity: warning
      annotations:
        summary: |-
          {{ $labels.service_name -}}
          {{ with $labels.target }} → {{ . }}{{ end -}}
          {{ with $labels.model }} ({{ . }}){{ end -}}
          {{ with $labels.route }} {{ . }}{{ end -}}
          {{ if or $labels.environment $labels.site }} in {{ $labels.environment -}}
          {{ if and $labels.environment $labels.site }}/{{ end }}{{ $labels.site }}{{ end }}: the quota {{ $labels.quota }} is running low, with {{ humanizePercentage $value }} left
        description: Calls will get 429 if it runs out. Open the hub to see which services use it.
        url: |-
          {{ with query `stormwatch_hub_info or (last_over_time(stormwatch_hub_info[1d]) unless on () stormwatch_hub_info)` -}}
          {{ with first . }}{{ .Labels.url }}{{ end }}{{ else }}http://127.0.0.1:9310{{ end }}/
        runbook_url: |-
          {{ with query `stormwatch_hub_info or (last_over_time(stormwatch_hub_info[1d]) unless on () stormwatch_hub_info)` -}}
          {{ with first . }}{{ .Labels.url }}{{ end }}{{ else }}http://127.0.0.1:9310{{ end }}/runbooks/StormwatchQuotaLow
    - alert: StormwatchBilling
      expr: |-
        max without (job, instance, namespace, pod, container, endpoint, service, node, pod_template_hash, controller_revision_hash, statefulset_kubernetes_io_pod_name, kubernetes_namespace, kubernetes_pod_name) (
          stormwatch_billing_refused
        )
        unless on (environment, site, service_name, target, model) stormwatch_edge_silenced
      for: 0s
      labels:
        severity: warning
      annotations:
        summary: |-
          {{ $labels.service_name -}}
          {{ with $labels.target }} → {{ . }}{{ end -}}
          {{ with $labels.model }} ({{ . }}){{ end -}}
          {{ with $labels.route }} {{ . }}{{ end -}}
          {{ if or $labels.environment $labels.site }} in {{ $labels.environment -}}
          {{ if and $labels.environment $labels.site }}/{{ end }}{{ $labels.site }}{{ end }}: the provider answers with {{ $labels.code }}
        description: Retrying cannot help; this is billing. Add credit or raise the spending limit.
        url: |-
          {{ with query `stormwatch_hub_info or (last_over_time(stormwatch_hub_info[1d]) unless on () stormwatch_hub_info)` -}}
          {{ with first . }}{{ .Labels.url }}{{ end }}{{ else }}http://127.0.0.1:9310{{ end }}/
        runbook_url: |-
          {{ with query `stormwatch_hub_info or (last_over_time(stormwatch_hub_info[1d]) unless on () stormwatch_hub_info)` -}}
          {{ with first . }}{{ .Labels.url }}{{ end }}{{ else }}http://127.0.0.1:9310{{ end }}/runbooks/StormwatchBilling
  - name: stormwatch-recordings
    interval: 30s
    rules:
    - record: service:stormwatch_inbound_requests:rate2m
      expr: |-
        max without (job, instance, namespace, pod, container, endpoint, service, node, pod_template_hash, controller_revision_hash, statefulset_kubernetes_io_pod_name, kubernetes_namespace, kubernetes_pod_name) (
          rate(stormwatch_inbound_requests_total[2m])
        )
    - record: service:stormwatch_inbound_errors:rate2m
      expr: |-
        max without (job, instance, namespace, pod, container, endpoint, service, node, pod_template_hash, controller_revision_hash, statefulset_kubernetes_io_pod_name, kubernetes_namespace, kubernetes_pod_name) (
          rate(stormwatch_inbound_errors_total[2m])
        )
    - record: service:stormwatch_redeliveries:rate2m
      expr: |-
        max without (job, instance, namespace, pod, container, endpoint, service, node, pod_template_hash, controller_revision_hash, statefulset_kubernetes_io_pod_name, kubernetes_namespace, kubernetes_pod_name) (
          rate(stormwatch_redeliveries_total[2m])
        )
    - record: edge:stormwatch_attempts:rate2m
      expr: |-
        max without (job, instance, namespace, pod, container, endpoint, service, node, pod_template_hash, controller_revision_hash, statefulset_kubernetes_io_pod_name, kubernetes_namespace, kubernetes_pod_name) (
          rate(stormwatch_attempts_total[2m])
        )
    - record: edge:stormwatch_caused_attempts:rate2m
      expr: |-
        max without (job, instance, namespace, pod, container, endpoint, service, node, pod_template_hash, controller_revision_hash, statefulset_kubernetes_io_pod_name, kubernetes_namespace, kubernetes_pod_name) (
          rate(stormwatch_caused_attempts_total[2m])
        )
    - record: edge:stormwatch_retries:rate2m
      expr: |-
        max without (job, instance, namespace, pod, container, endpoint, service, node, pod_template_hash, controller_revision_hash, statefulset_kubernetes_io_pod_name, kubernetes_namespace, kubernetes_pod_name) (
          rate(stormwatch_retries_total[2m])
        )
    - record: edge:stormwatch_rate_limited:rate2m
      expr: |-
        max without (job, instance, namespace, pod, container, endpoint, service, node, pod_template_hash, controller_revision_hash, statefulset_kubernetes_io_pod_name, kubernetes_namespace, kubernetes_pod_name) (
          rate(stormwatch_rate_limited_total[2m])
        )
    - record: service:stormwatch_errors_per_request:ratio_rate2m
      expr: service:stormwatch_inbound_errors:rate2m / (service:stormwatch_inbound_requests:rate2m > 0)
    - record: edge:stormwatch_attempts_per_request:ratio_rate2m
      expr: |-
        edge:stormwatch_caused_attempts:rate2m
        / ignoring (target, model) group_left ()
        (service:stormwatch_inbound_requests:rate2m - service:stormwatch_redeliveries:rate2m > 0)
    - record: edge:stormwatch_attempts_per_call:ratio_rate2m
      expr: edge:stormwatch_attempts:rate2m / (edge:stormwatch_attempts:rate2m - edge:stormwatch_retries:rate2m > 0)
    - record: edge:stormwatch_retries_per_attempt:ratio_rate2m
      expr: edge:stormwatch_retries:rate2m / (edge:stormwatch_attempts:rate2m > 0)
    - record: edge:stormwatch_rate_limited_per_attempt:ratio_rate2m
      expr: edge:stormwatch_rate_limited:rate2m / (edge:stormwatch_attempts:rate2m > 0)
