"""A member with no workers and no torch, so that two cores can run fifty jobs. It logs what it sees in its etcd."""

import json
import os
import signal
import ssl
import sys
import time
import urllib.request
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from elasticjob.agent.session import Endpoint, EtcdSession
from elasticjob.protocol import etcd_gateway, records

folder, pod, certificates = Path(sys.argv[1]), os.environ["ELASTICJOB_POD_NAME"], os.environ["ELASTICJOB_TLS"]
address, (host, port) = os.environ["ELASTICJOB_ETCD_ADDRESS"], os.environ["ELASTICJOB_ETCD"].split(":")
tls = ssl.create_default_context(cafile=f"{certificates}/ca.crt")
tls.load_cert_chain(f"{certificates}/client.crt", f"{certificates}/client.key")
tls.check_hostname = False
registration = records.Registration(os.environ["ELASTICJOB_POD_IP"], 1, procs=1, protocol=records.PROTOCOL)


def note(what):
    with (folder / what).open("a") as file:
        print(time.time(), file=file)


def obey():
    global registration
    order = session.round
    if order and order.stop and registration.running:
        note(f"stopped-{order.number}")
        registration = replace(registration, running=False, port=registration.port + 1)
    elif order and any(pod == name for name, _, _ in order.members):
        registration = replace(registration, round=order.number, running=True)
    elif order and order.stop:
        registration = replace(registration, round=order.number)
    session.publish(registration)


def note_expiries():
    request = json.dumps({"create_request": etcd_gateway.select(records.MEMBERS)}).encode()
    for line in urllib.request.urlopen(f"https://{address}:{port}/v3/watch", request, context=tls):
        for entry in etcd_gateway.changed(etcd_gateway.parse(line)):
            if entry.value is None:
                note(f"expired-{entry.key.rpartition('/')[2]}")


signal.signal(signal.SIGTERM, lambda *_: os._exit(1))
session = EtcdSession(
    Endpoint([address], int(port), host, tls), pod, int(os.environ["ELASTICJOB_HEARTBEAT_TIMEOUT"]), obey
)
session.publish(registration)
session.start()
while True:
    with suppress(OSError):
        note_expiries()
    time.sleep(1)
