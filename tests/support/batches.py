"""Inputs and outputs of `epd batch`, and a run of it in this process."""

import asyncio
import json
from functools import partial

import httpx

from epd.batch.client import Client
from epd.batch.flow import Window, answer_all
from epd.batch.output import open_output
from tests.support.pictures import ask


def line(custom_id, text="?", **body):
    body = {"messages": ask(text), "max_tokens": 4, "temperature": 0, **body}
    fields = {"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions", "body": body}
    return json.dumps(fields, ensure_ascii=False)


def rows_in(path):
    return [json.loads(row) for row in path.read_bytes().splitlines()]


def text_of(row):
    return row["response"]["body"]["choices"][0]["message"]["content"]


def run_batch(url, entries, output, window=None, patience=30):
    """Returns all rows that the output then has."""
    connect = partial(httpx.AsyncClient, base_url=url, verify=False, timeout=60)
    client = Client(connect, patience_seconds=patience, pause_seconds=0.02)
    with open_output(output) as rows:
        asyncio.run(answer_all(rows.without_row(entries), client, rows, window or Window(8)))
    return rows_in(output)
