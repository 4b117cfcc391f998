"""Load a server and report on it, and predict which topology would serve that load best.

requests = make_requests(Workload(name="photo"), count=8, seed=1)    # workloads.py
async with connect(url) as client:                                   # client.py
    results = await at_concurrency(client.send, requests, 4)         # load.py
summary = summarise(results, Limits(first_token=10, gap=0.2))        # summary.py
"""
