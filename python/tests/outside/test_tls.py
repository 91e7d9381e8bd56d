"""A provider behind TLS."""

import asyncio
import subprocess
from pathlib import Path

from depute import Agent, Model

CROWD = 300
CERTIFY = (
    "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=model"
    " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    " -keyout key.pem -out cert.pem"
)


def test_a_crowd_is_not_held_to_the_streams_of_one_http2_connection(monkeypatch):
    subprocess.run(CERTIFY.split(), check=True, capture_output=True)
    monkeypatch.setenv("SSL_CERT_FILE", str(Path("cert.pem").resolve()))

    async def crowd(agent):
        return await asyncio.gather(*(agent.arun("Hi") for _ in range(CROWD)))

    command = ["node", Path(__file__).with_name("crowded.cjs"), str(CROWD)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = f"https://127.0.0.1:{int(server.stdout.readline())}/v1"
            answers = asyncio.run(crowd(Agent(Model("openai-chat:m", base_url=url, api_key="k"))))
        finally:
            server.terminate()
    assert set(answers) == {str(CROWD)}
