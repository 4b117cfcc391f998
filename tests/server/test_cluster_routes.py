from prometheus_client.parser import text_string_to_metric_families

from tests.support.endpoint import cached_tokens
from tests.support.local import serve_locally
from tests.support.pictures import ask, noise


def test_a_trace_shows_each_stage_and_pull_in_order(server):
    spans = server.spans(server.chat(ask(noise(), "?", detail="low")))
    spans.sort(key=lambda span: span["end_ms"])  # prefill may start on the text before the rest
    assert [(span["name"], span["worker"], span.get("transport")) for span in spans] == [
        ("preprocess", "gateway", None),
        ("preprocess", "gateway", None),
        ("pull_pixels", "E0", "nixl"),
        ("encode", "E0", None),
        ("pull_embeddings", "P0", "nixl"),
        ("prefill", "P0", None),
        ("pull_kv", "D0", "nixl"),
        ("decode", "D0", None),
    ]
    assert all(0 <= span["start_ms"] <= span["end_ms"] for span in spans)


def test_stages_in_one_worker_pull_only_pixels(tiny):
    with serve_locally(tiny, "1EPD") as server:
        names = {span["name"] for span in server.spans(server.chat(ask(noise(), "?")))}
    assert names == {"preprocess", "pull_pixels", "encode", "prefill", "decode"}


def test_metrics_count_what_happened(tiny):
    def read(text):
        samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
        return {
            (s.name, *[v for k, v in s.labels.items() if k != "model_name"]): s.value
            for s in samples
        }

    with serve_locally(tiny, metrics_prefix="vllm") as server:
        messages = ask(noise(), "?", detail="low")
        cold, warm = server.chat(messages, 5), server.chat(messages, 5)
        with server.local["D0"].compute.shut():
            stream = server.chat(ask("?"), 2, stream=True)
            busy = read(server.http.get("/metrics").text)
        list(stream)
        server.assert_nothing_held()
        idle = read(server.http.get("/metrics").text)
    assert (busy["vllm:num_requests_running",], idle["vllm:num_requests_running",]) == (1, 0)
    assert busy["vllm:kv_cache_usage_perc",] > idle["vllm:kv_cache_usage_perc",] == 0
    prompts = 2 * cold.usage.prompt_tokens + 16 + 4
    expected = {
        ("num_requests_waiting",): 0,
        ("time_to_first_token_seconds_count",): 3,
        ("inter_token_latency_seconds_count",): 9,
        ("e2e_request_latency_seconds_count",): 3,
        ("prompt_tokens_total",): prompts,
        ("generation_tokens_total",): 12,
        ("prefix_cache_queries_total",): prompts,
        ("prefix_cache_hits_total",): cached_tokens(warm),
        ("num_preemptions_total",): 0,
        ("stage_batched_total", "encode", "E0"): 1,
        ("stage_batches_total", "decode", "D0"): 9,
        ("stage_requests_total", "prefill", "P0"): 3,
        ("stage_cache_hits_total", "prefill", "P0"): cached_tokens(warm),
        ("transfer_bytes_total", "nixl", "E0"): 32 * 32 * 3,
        ("transfer_fallbacks_total", "nixl", "gateway"): 0,
    }
    assert {key: idle[(f"vllm:{key[0]}", *key[1:])] for key in expected} == expected
    assert idle["vllm:transfer_seconds_total", "nixl", "D0"] > 0
    assert idle["vllm:stage_queue_seconds_total", "decode", "D0"] > 0
