# promtool test rules alerts/tests.yml
# Every alert has a case that fires and one that stays quiet: promtool passes a quiet case even for a misspelt name.
rule_files: [rules.yml]
evaluation_interval: 1m

tests:
  - name: A page fires once for two hubs, holds while they are away, and ends when they say so
    interval: 1m
    input_series:
      - series: stormwatch_hub_info{job="sw", instance="a", url="https://hub"}
        values: 1x4 stale _x4 1x4
      - series: stormwatch_page_active{job="sw", instance="a", pod="a", alertname="StormwatchAmplification", severity="critical", kind="amplification", environment="prod", service_name="chat", target="api:443", model="gpt-4o", incident_id="i1", storm_id="s1", team="ml"}
        values: _ _ 1x2 stale _x4 1 1 0x2
      - series: stormwatch_page_active{job="sw", instance="b", pod="b", alertname="StormwatchAmplification", severity="critical", kind="amplification", environment="prod", service_name="chat", target="api:443", model="gpt-4o", incident_id="i1", storm_id="s1", team="ml"}
        values: _ _ 1x2 stale _x4 1 1 0x2
      - series: stormwatch_page_amplification_ratio{incident_id="i1", severity="critical"}
        values: _ _ 3.41x2 stale
      - series: stormwatch_page_error_ratio{incident_id="i1", severity="critical"}
        values: _ _ 0.002x2 stale
    alert_rule_test:
      - { eval_time: 1m, alertname: StormwatchAmplification }
      - eval_time: 2m
        alertname: StormwatchAmplification
        exp_alerts: &amplification
          - exp_labels: { severity: critical, kind: amplification, environment: prod, service_name: chat, target: "api:443", model: gpt-4o, incident_id: i1, storm_id: s1, team: ml }
            exp_annotations:
              summary: "chat → api:443 (gpt-4o) in prod: 3.4× load from retries; errors still 0.2%"
              description: Retries are multiplying the load on the target. Open the link to see the storm and its kill switch.
              url: https://hub/storms/s1
              runbook_url: https://hub/runbooks/StormwatchAmplification
      - { eval_time: 8m, alertname: StormwatchAmplification, exp_alerts: *amplification }
      - { eval_time: 13m, alertname: StormwatchAmplification }
      - { eval_time: 3m, alertname: StormwatchRateLimit }

  - name: The other pages, each linking to the installation that raised it
    interval: 1m
    input_series:
      - series: stormwatch_hub_info{job="another", url="https://another"}
        values: 1x4
      - series: stormwatch_hub_info{job="sw", url="https://hub"}
        values: 1x4
      - series: stormwatch_page_active{job="sw", alertname="StormwatchRateLimit", severity="critical", site="eu", service_name="chat", target="api:443", incident_id="i2", storm_id="s2"}
        values: 1 1 0 0
      - series: stormwatch_page_rate_limited_ratio{incident_id="i2", severity="critical"}
        values: 0.45x3
      - series: stormwatch_page_error_ratio{incident_id="i2", severity="critical"}
        values: 0.12x3
      - series: stormwatch_page_active{job="sw", alertname="StormwatchClientLoop", severity="critical", service_name="api", route="GET /sync", client="plugin", incident_id="i3", storm_id="s3"}
        values: 1 1 0 0
      - series: stormwatch_page_amplification_ratio{incident_id="i3", severity="critical"}
        values: 1.5x3
      - series: stormwatch_page_active{job="sw", alertname="StormwatchBreakerFlap", severity="warning", environment="prod", site="eu", service_name="cart", target="db", incident_id="i4", storm_id="s4"}
        values: 1 1 0 0
      - series: stormwatch_page_breaker_flaps{incident_id="i4", severity="warning"}
        values: 2x3
      - series: stormwatch_page_active{job="sw", alertname="StormwatchOutage", severity="warning", service_name="cart", target="pay", incident_id="i5", storm_id="s5"}
        values: 1 1 0 0
      - series: stormwatch_page_active{job="sw", alertname="StormwatchSwitchExpiring", severity="critical", service_name="chat", target="api:443", incident_id="i2", storm_id="s2", switch_id="w1"}
        values: 1 1 0 0
      - series: stormwatch_switch_expiry_timestamp_seconds{switch_id="w1"}
        values: 300x3
    alert_rule_test:
      - eval_time: 1m
        alertname: StormwatchRateLimit
        exp_alerts:
          - exp_labels: { severity: critical, site: eu, service_name: chat, target: "api:443", incident_id: i2, storm_id: s2 }
            exp_annotations:
              summary: "chat → api:443 in eu: 45% of attempts get 429; errors 12%"
              description: The target is rate limiting, and the calls are not failing over. Open the link to see the storm.
              url: https://hub/storms/s2
              runbook_url: https://hub/runbooks/StormwatchRateLimit
      - eval_time: 1m
        alertname: StormwatchClientLoop
        exp_alerts:
          - exp_labels: { severity: critical, service_name: api, route: GET /sync, client: plugin, incident_id: i3, storm_id: s3 }
            exp_annotations:
              summary: "api GET /sync: 1.50× load from plugin repeating failed requests"
              description: Callers are repeating failed requests at this service. Open the link to see the storm and its kill switch.
              url: https://hub/storms/s3
              runbook_url: https://hub/runbooks/StormwatchClientLoop
      - eval_time: 1m
        alertname: StormwatchBreakerFlap
        exp_alerts:
          - exp_labels: { severity: warning, environment: prod, site: eu, service_name: cart, target: db, incident_id: i4, storm_id: s4 }
            exp_annotations:
              summary: "cart → db in prod/eu: breaker reopened 2 times in 10 minutes"
              description: The target fails again each time its traffic comes back. Open the link to see the storm.
              url: https://hub/storms/s4
              runbook_url: https://hub/runbooks/StormwatchBreakerFlap
      - eval_time: 1m
        alertname: StormwatchOutage
        exp_alerts:
          - exp_labels: { severity: warning, service_name: cart, target: pay, incident_id: i5, storm_id: s5 }
            exp_annotations:
              summary: "cart → pay: a circuit breaker stays open"
              description: The caller's own protection holds back the load, but the calls that it refuses fail. Open the link.
              url: https://hub/storms/s5
              runbook_url: https://hub/runbooks/StormwatchOutage
      - eval_time: 1m
        alertname: StormwatchSwitchExpiring
        exp_alerts:
          - exp_labels: { severity: critical, service_name: chat, target: "api:443", incident_id: i2, storm_id: s2, switch_id: w1 }
            exp_annotations:
              summary: "chat → api:443: the switch holding this storm expires in 4m 0s"
              description: When it expires, retries return even if the target is failing. Extend or release w1.
              url: https://hub/storms/s2
              runbook_url: https://hub/runbooks/StormwatchSwitchExpiring
      - { eval_time: 3m, alertname: StormwatchRateLimit }
      - { eval_time: 3m, alertname: StormwatchClientLoop }
      - { eval_time: 3m, alertname: StormwatchBreakerFlap }
      - { eval_time: 3m, alertname: StormwatchOutage }
      - { eval_time: 3m, alertname: StormwatchSwitchExpiring }

  - name: Switches that are left on, or not enforced by all
    interval: 1m
    input_series:
      - series: stormwatch_hub_info{url="https://hub"}
        values: 1x9
      - series: stormwatch_switch_created_timestamp_seconds{pod="a", switch_id="w1", level="tight", service_name="chat", target="*"}
        values: -14250x9
      - { series: 'stormwatch_switch_enforcers{pod="a", switch_id="w1", level="tight", service_name="chat", target="*", state="enforcing"}', values: 11x9 }
      - { series: 'stormwatch_switch_enforcers{pod="b", switch_id="w1", level="tight", service_name="chat", target="*", state="enforcing"}', values: 11x9 }
      - { series: 'stormwatch_switch_enforcers{pod="a", switch_id="w1", level="tight", service_name="chat", target="*", state="pending"}', values: 1x5 0x3 }
      - { series: 'stormwatch_switch_enforcers{pod="a", switch_id="w2", level="shed", service_name="caht", target="*", state="enforcing"}', values: 0x5 stale }
    alert_rule_test:
      - { eval_time: 2m, alertname: StormwatchSwitchLeftOn }
      - eval_time: 5m
        alertname: StormwatchSwitchLeftOn
        exp_alerts:
          - exp_labels: { severity: warning, switch_id: w1, level: tight, service_name: chat, target: "*" }
            exp_annotations:
              summary: Switch w1 (tight on chat → *) has been on for 4h 2m 30s
              description: While it is on, failures that a retry would hide reach users. Release it, or fix what it is holding back.
              url: https://hub/
              runbook_url: https://hub/runbooks/StormwatchSwitchLeftOn
      - { eval_time: 1m, alertname: StormwatchSwitchNotEnforced }
      - eval_time: 4m
        alertname: StormwatchSwitchNotEnforced
        exp_alerts:
          - exp_labels: { severity: warning, switch_id: w1, level: tight, service_name: chat, target: "*" }
            exp_annotations:
              summary: Switch w1 (tight on chat → *) is enforced by 11 of 12 processes
              description: Any process that is not applying the switch still retries. Run `stormwatch switch list` to see why.
              url: https://hub/
              runbook_url: https://hub/runbooks/StormwatchSwitchNotEnforced
          - exp_labels: { severity: warning, switch_id: w2, level: shed, service_name: caht, target: "*" }
            exp_annotations:
              summary: Switch w2 (shed on caht → *) is enforced by 0 of 0 processes
              description: Any process that is not applying the switch still retries. Run `stormwatch switch list` to see why.
              url: https://hub/
              runbook_url: https://hub/runbooks/StormwatchSwitchNotEnforced
      - { eval_time: 8m, alertname: StormwatchSwitchNotEnforced }

  - name: A steady source that stops is silent, but a job that ends is not, nor is anything once the hub is down
    interval: 1m
    input_series:
      - series: stormwatch_hub_info{url="https://hub"}
        values: 1x85 stale
      - series: stormwatch_detector_lag_seconds
        values: 0.5x85 stale
      - series: stormwatch_source_heard_timestamp_seconds{environment="prod", service_name="chat", kind="agent"}
        values: 0+60x70 4200x14 stale
      - series: stormwatch_source_heard_timestamp_seconds{environment="prod", service_name="batch", kind="agent"}
        values: _x60 3600+60x10 4200x14 stale
      - series: stormwatch_source_heard_timestamp_seconds{environment="prod", service_name="search", kind="otlp"}
        values: 0+60x85 stale
    alert_rule_test:
      - { eval_time: 74m, alertname: StormwatchSourceSilent }
      - eval_time: 80m
        alertname: StormwatchSourceSilent
        exp_alerts:
          - exp_labels: { severity: warning, environment: prod, service_name: chat, kind: agent }
            exp_annotations:
              summary: "chat in prod: nothing from its agent source for 10m 0s"
              description: A storm there would not be seen. The service may be down, or only unable to reach the hub.
              url: https://hub/
              runbook_url: https://hub/runbooks/StormwatchSourceSilent
      - { eval_time: 95m, alertname: StormwatchSourceSilent }

  - name: A silence holds back the warnings about its services and switches, until it ends
    interval: 1m
    input_series:
      - { series: 'stormwatch_hub_info{url="https://hub"}', values: 1x90 }
      - { series: stormwatch_detector_lag_seconds, values: 0.5x90 }
      - { series: 'stormwatch_source_heard_timestamp_seconds{environment="prod", service_name="chat", kind="agent"}', values: 0+60x70 4200x19 }
      - { series: 'stormwatch_service_silenced{environment="prod", service_name="chat"}', values: 1x82 stale }
      - { series: 'stormwatch_service_silenced{environment="staging", service_name="chat"}', values: 1x90 }
      - { series: 'stormwatch_switch_created_timestamp_seconds{switch_id="w1"}', values: -14250x90 }
      - { series: 'stormwatch_switch_enforcers{switch_id="w1", state="enforcing"}', values: 0x90 }
      - { series: 'stormwatch_switch_silenced{switch_id="w1"}', values: 1x82 stale }
    promql_expr_test:
      - { eval_time: 82m, expr: ALERTS }
      - eval_time: 87m
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        exp_samples:
          - { labels: '{alertname="StormwatchSourceSilent"}', value: 1 }
          - { labels: '{alertname="StormwatchSwitchLeftOn"}', value: 1 }
          - { labels: '{alertname="StormwatchSwitchNotEnforced"}', value: 1 }

  - name: A restart is not an outage, but a hub that is away or stalled is
    interval: 1m
    input_series:
      - series: stormwatch_hub_info{url="https://hub"}
        values: 1x4 stale _x4 1x9
      - series: stormwatch_detector_lag_seconds
        values: 0.5 0.5 stale 0.5 0.5 stale _x4 0.5 60+60x8
    alert_rule_test:
      - { eval_time: 2m, alertname: StormwatchDown }
      - eval_time: 8m
        alertname: StormwatchDown
        exp_alerts: &down
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: No stormwatch hub has been detecting for 4m 0s
              description: >-
                No storm will page, and no switch can be turned on. Switches that are on stay on until they expire. Look
                at the target's error in Prometheus (401 is a bad token), then at the hub's /healthz and its log.
              url: https://hub/
              runbook_url: https://hub/runbooks/StormwatchDown
      - { eval_time: 10m, alertname: StormwatchDown }
      - { eval_time: 14m, alertname: StormwatchDown, exp_alerts: *down }

  - name: Pages that stay undelivered, and input that keeps being lost
    interval: 1m
    input_series:
      - { series: 'stormwatch_hub_info{url="https://hub"}', values: 1x30 }
      - { series: 'stormwatch_notifications_pending{receiver="on-call"}', values: 0 1 0 2x5 }
      - { series: stormwatch_input_records_total, values: 0+1000x30 }
      - { series: stormwatch_input_unparsed_total, values: 0+10x30 }
      - { series: stormwatch_input_dropped_total, values: 0+30x30 }
    alert_rule_test:
      - { eval_time: 1m, alertname: StormwatchPagesUndelivered }
      - eval_time: 6m
        alertname: StormwatchPagesUndelivered
        exp_alerts:
          - exp_labels: { severity: warning, receiver: on-call }
            exp_annotations:
              summary: Receiver on-call has not taken 2 of the hub's notifications
              description: Someone may not have been paged. Run `stormwatch status`, then read the hub's log for the cause.
              url: https://hub/
              runbook_url: https://hub/runbooks/StormwatchPagesUndelivered
      - { eval_time: 10m, alertname: StormwatchInputLost }
      - &lost
        eval_time: 20m
        alertname: StormwatchInputLost
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: stormwatch lost 300 records in 10 minutes
              description: A storm may be missed, because counts are being dropped or cannot be read. Open the hub's Sources page.
              url: https://hub/
              runbook_url: https://hub/runbooks/StormwatchInputLost

  - name: Many unparsed records are lost input, but a few are not
    interval: 1m
    input_series:
      - { series: 'stormwatch_hub_info{url="https://hub"}', values: 1x45 }
      - { series: stormwatch_input_records_total, values: 0+100x25 2700+1000x20 }
      - { series: stormwatch_input_unparsed_total, values: 0+30x45 }
    alert_rule_test:
      - *lost
      - { eval_time: 40m, alertname: StormwatchInputLost }

  - name: A quota warns while the hub says that it is low, and not merely when little is left
    interval: 1m
    input_series:
      - { series: 'stormwatch_hub_info{url="https://hub"}', values: 1x5 }
      - { series: 'stormwatch_quota_remaining_ratio{pod="a", service_name="chat", target="api", quota="tokens"}', values: 0.12x5 }
      - { series: 'stormwatch_quota_low{pod="a", service_name="chat", target="api", quota="tokens"}', values: 0 0 1x3 }
    alert_rule_test:
      - { eval_time: 1m, alertname: StormwatchQuotaLow }
      - eval_time: 2m
        alertname: StormwatchQuotaLow
        exp_alerts:
          - exp_labels: { severity: warning, service_name: chat, target: api, quota: tokens }
            exp_annotations:
              summary: "chat → api: the quota tokens is running low, with 12% left"
              description: Calls will get 429 if it runs out. Open the hub to see which services use it.
              url: https://hub/
              runbook_url: https://hub/runbooks/StormwatchQuotaLow

  - name: A spent balance warns with the provider's code
    interval: 1m
    input_series:
      - { series: 'stormwatch_hub_info{url="https://hub"}', values: 1x5 }
      - { series: 'stormwatch_billing_refused{service_name="chat", target="api", code="insufficient_quota"}', values: 1 1 stale }
    alert_rule_test:
      - eval_time: 1m
        alertname: StormwatchBilling
        exp_alerts:
          - exp_labels: { severity: warning, service_name: chat, target: api, code: insufficient_quota }
            exp_annotations:
              summary: "chat → api: the provider answers with insufficient_quota"
              description: Retrying cannot help; this is billing. Add credit or raise the spending limit.
              url: https://hub/
              runbook_url: https://hub/runbooks/StormwatchBilling
      - { eval_time: 3m, alertname: StormwatchBilling }

  - name: A silence on one edge holds back the warnings about its quota and its billing
    interval: 1m
    input_series:
      - { series: 'stormwatch_billing_refused{service_name="chat", target="api", code="402"}', values: 1x3 }
      - { series: 'stormwatch_billing_refused{service_name="chat", target="search", code="402"}', values: 1x3 }
      - { series: 'stormwatch_quota_remaining_ratio{service_name="chat", target="api"}', values: 0.1x3 }
      - { series: 'stormwatch_quota_low{service_name="chat", target="api"}', values: 1x3 }
      - { series: 'stormwatch_edge_silenced{service_name="chat", target="api"}', values: 1x3 }
    promql_expr_test:
      - eval_time: 2m
        expr: count by (alertname, target) (ALERTS{service_name="chat"})
        exp_samples:
          - { labels: '{alertname="StormwatchBilling", target="search"}', value: 1 }

  - name: The recordings take each series once
    interval: 1m
    input_series:
      - { series: 'stormwatch_inbound_requests_total{pod="a", service_name="chat"}', values: 0+720x5 }
      - { series: 'stormwatch_inbound_errors_total{pod="a", service_name="chat"}', values: 0+180x5 }
      - { series: 'stormwatch_redeliveries_total{pod="a", service_name="chat"}', values: 0+120x5 }
      - { series: 'stormwatch_attempts_total{pod="a", service_name="chat", target="api"}', values: 0+2400x5 }
      - { series: 'stormwatch_attempts_total{pod="b", service_name="chat", target="api"}', values: 0+2400x5 }
      - { series: 'stormwatch_caused_attempts_total{pod="a", service_name="chat", target="api"}', values: 0+2400x5 }
      - { series: 'stormwatch_retries_total{pod="a", service_name="chat", target="api"}', values: 0+1200x5 }
      - { series: 'stormwatch_rate_limited_total{pod="a", service_name="chat", target="api"}', values: 0+300x5 }
    promql_expr_test:
      - eval_time: 4m
        expr: sum by (__name__) ({__name__=~".+:ratio_rate2m|edge:stormwatch_attempts:rate2m"})
        exp_samples:
          - { labels: "edge:stormwatch_attempts:rate2m", value: 40 }
          - { labels: "edge:stormwatch_attempts_per_request:ratio_rate2m", value: 4 }
          - { labels: "edge:stormwatch_attempts_per_call:ratio_rate2m", value: 2 }
          - { labels: "edge:stormwatch_retries_per_attempt:ratio_rate2m", value: 0.5 }
          - { labels: "edge:stormwatch_rate_limited_per_attempt:ratio_rate2m", value: 0.125 }
          - { labels: "service:stormwatch_errors_per_request:ratio_rate2m", value: 0.25 }
