# Alert rules for Prometheus. They expect the scrape job to be named "quorumd"; docs/metrics.md has the metrics.
groups:
  - name: quorumd
    rules:
      - alert: QuorumdDown
        expr: up{job="quorumd"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "quorumd on {{ $labels.instance }} does not answer"
          description: "Run `quorumctl history` there; it works with the daemon down."

      - alert: QuorumdNoQuorum
        expr: quorumd_quorate == 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no quorum"
          description: "Run `quorumctl why` there."

      - alert: QuorumdLostQuorum
        expr: increase(quorumd_quorum_losses_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} lost quorum in the last 10 minutes"
          description: "Run `quorumctl history` there."

      - alert: QuorumdNoSpareVote
        expr: quorumd_spare_votes == 0 and quorumd_quorate == 1 and quorumd_votes < quorumd_expected_votes
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "One more failure may cost the cluster of {{ $labels.instance }} its quorum"
          description: "Run `quorumctl why` there, and bring the absent nodes back."

      - alert: QuorumdNodeAbsent
        expr: quorumd_peer_absent == 1 and on (job, instance) quorumd_is_leader == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Node {{ $labels.peer }} is absent: {{ $labels.cause }}"
          description: "Run `quorumctl why` on {{ $labels.instance }}."

      - alert: QuorumdLeaseRanLow
        expr: quorumd_least_lease_seconds < 0.25 * quorumd_token_timeout_seconds
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} came within {{ $value | humanizeDuration }} of losing quorum"
          description: "Look for stalls and packet loss, or raise token_timeout."

      - alert: QuorumdStalled
        expr: quorumd_longest_stall_seconds > 0.25 * quorumd_token_timeout_seconds
        labels: {severity: warning}
        annotations:
          summary: "quorumd on {{ $labels.instance }} did not run for {{ $value | humanizeDuration }}"
          description: "The host was paused, swapping or overloaded."

      - alert: QuorumdSlowDisk
        expr: quorumd_slowest_sync_seconds > 0.25 * quorumd_token_timeout_seconds or quorumd_disk_sick == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The state disk of {{ $labels.instance }} is slow or failing"
          description: "Run `journalctl -u quorumd` there."

      - alert: QuorumdLinkDown
        expr: quorumd_link_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Link {{ $labels.link }} from {{ $labels.instance }} to node {{ $labels.peer }} is down"
          description: "Run `quorumctl status` there."

      - alert: QuorumdRingsFlapping
        expr: increase(quorumd_rings_total[15m]) > 20
        labels: {severity: warning}
        annotations:
          summary: "The ring of {{ $labels.instance }} keeps changing"
          description: "Run `quorumctl history` there."

      - alert: QuorumdMisconfiguredPeer
        expr: rate(quorumd_packets_rejected_total{cause=~"wrong_.*|duplicate_id"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} ignores packets: {{ $labels.cause }}"
          description: "Run `quorumctl why` there."

      - alert: QuorumdConfigDiffers
        expr: quorumd_config_differences > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "The config file on {{ $labels.instance }} differs from the cluster"
          description: "Run `quorumctl status` there."

      - alert: QuorumdConfigInvalid
        expr: quorumd_config_invalid == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "quorumd on {{ $labels.instance }} would not start with its config file"
          description: "Run `quorumctl check` there."

      - alert: QuorumdLostWrites
        expr: quorumd_diverged_states > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} had acknowledged changes that the cluster lacks"
          description: "Run `quorumctl why` there."
