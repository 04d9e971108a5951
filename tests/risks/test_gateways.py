"""The retry settings that a driver reads must be what the real gateway then does."""

import pytest

from stormwatch.core.retry_layers import UNBOUNDED, FaultKind, Precision
from stormwatch.gateways.retry_settings import envoy_call_sites, haproxy_call_sites, nginx_call_site
from tests.gateways.rigs import PLACE, RIGS, measure, running


@pytest.mark.slow
@pytest.mark.parametrize("kind", RIGS)
def test_what_is_read_is_what_the_gateway_sends(kind, upstream):
    with running(kind, upstream) as rig:
        driver = rig.driver()
        sites = driver.call_sites()
        assert sorted(edge.target for edge in sites) == ["api", "other"]
        (site,) = sites[PLACE.edge("api")]
        assert site.precision is Precision.EXACT
        for fault, status, attempts in ((FaultKind.SERVER_ERROR, 503, 3), (FaultKind.RATE_LIMIT, 429, 1)):
            upstream.script = lambda request, status=status: status
            assert site.under(fault) == rig.attempts() == attempts
        driver.enforce([measure()])
        assert driver.call_sites() == sites, "a switch is not a fix"


@pytest.mark.parametrize(
    ("tries", "servers", "expected"),
    [
        (3, "server 10.0.0.1;", (1, Precision.EXACT)),
        (0, "server 10.0.0.1; server 10.0.0.2:80 backup; server 10.0.0.3 down;", (2, Precision.EXACT)),
        (4, "server api.internal;", (4, Precision.AT_MOST)),
        (0, "server api.internal;", (1, Precision.AT_LEAST)),
    ],
)
def test_nginx_tries_each_server_once(tries, servers, expected):
    config = f"upstream pool {{ {servers} }} location / {{ include /x/upstreams/api.conf; proxy_pass http://pool/; }}"
    site = nginx_call_site("api", f"proxy_next_upstream_tries {tries};", config)
    assert (site.under(FaultKind.CONNECTION), site.precision) == expected
    assert site.under(FaultKind.SERVER_ERROR) == 1


def test_haproxy_backends_inherit_their_defaults():
    sites = haproxy_call_sites("""
        backend bare
        defaults eager
            retries 9
            retry-on all-retryable-errors
        defaults
            timeout server 5s
        backend named from eager
        backend own
            retries 1  # retries 7
        backend computed
            retries "${RETRIES}"
    """)
    found = {name: (site.layers[0].attempts, site.timeout) for name, site in sites.items()}
    assert found["bare"] == ((1, 1, 1, 4), UNBOUNDED)
    assert found["named"] == ((10, 1, 10, 10), UNBOUNDED)
    assert found["own"] == ((1, 1, 1, 2), None)
    assert sites["computed"].precision is Precision.AT_LEAST


def test_an_envoy_route_overrides_its_virtual_host():
    own = {"retry_on": "retriable-status-codes", "retriable_status_codes": [429], "num_retries": 4}
    routes = [
        {"route": {"weighted_clusters": {"clusters": [{"name": "a"}]}, "timeout": "0s"}},
        {"route": {"cluster": "b", "retry_policy": own}},
        {"redirect": {}},
    ]
    sites = envoy_call_sites(
        {"configs": [{"virtual_hosts": [{"retry_policy": {"retry_on": "5xx"}, "routes": routes}]}]}
    )
    found = {name: (site.layers[0].attempts, site.timeout) for name, (site,) in sites.items()}
    assert found == {"a": ((2, 1, 1, 2), UNBOUNDED), "b": ((1, 5, 1, 1), 15)}
