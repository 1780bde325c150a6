"""A user's suite, for the pytest plugin to run. It uses verbs in its own process."""

import os
import time

import pytest
from pyverbs import enums
from pyverbs.addr import AH, AHAttr, GlobalRoute
from pyverbs.cq import CQ
from pyverbs.device import Context, get_device_list
from pyverbs.mr import MR
from pyverbs.pd import PD
from pyverbs.pyverbs_error import PyverbsRDMAError
from pyverbs.qp import QP, QPAttr, QPCap, QPInitAttr
from pyverbs.wr import SGE, RecvWR, SendWR

NAMES = {"soft": "adverb0", "mlx5": "mlx5_0", "efa": "efa_0"}
GRH, QKEY = 40, 0x11


@pytest.fixture
def context():
    with Context(name=get_device_list()[0].name.decode()) as context:
        yield context


def send_to_self(context, payload):
    pd, cq = PD(context), CQ(context, 4)
    attributes = QPAttr()
    attributes.qkey = QKEY
    qp = QP(pd, QPInitAttr(enums.IBV_QPT_UD, scq=cq, rcq=cq, cap=QPCap()), attributes)
    source, sink = (MR(pd, GRH + len(payload), enums.IBV_ACCESS_LOCAL_WRITE) for _ in range(2))
    source.write(payload, len(payload))
    qp.post_recv(RecvWR(num_sge=1, sg=[SGE(sink.buf, sink.length, sink.lkey)]))
    route = GlobalRoute(dgid=context.query_gid(1, 0))
    ah = AH(pd, attr=AHAttr(dlid=context.query_port(1).lid, is_global=1, gr=route))
    request = SendWR(num_sge=1, sg=[SGE(source.buf, len(payload), source.lkey)])
    request.set_wr_ud(ah, qp.qp_num, QKEY)
    qp.post_send(request)
    completions = 0
    while completions < 2:
        completions += cq.poll(2)[0]
        time.sleep(0.001)
    return sink.read(len(payload), GRH)


def test_the_device_is_the_nic_of_the_run(adverb, context):
    assert context.name == NAMES[adverb.nic]


@pytest.mark.parametrize("size", [100, 200, 400, 800])
def test_the_bytes_are_this_tests_own(adverb, context, size):
    assert send_to_self(context, b"x" * size) == b"x" * size
    assert adverb.bytes == GRH + size


@pytest.mark.parametrize("attempt", range(2))
def test_a_port_is_down_until_the_test_ends(adverb, context, attempt):
    assert context.query_port(1).state == enums.IBV_PORT_ACTIVE
    adverb.inject("port-down")
    assert context.query_port(1).state == enums.IBV_PORT_DOWN


@pytest.mark.parametrize("attempt", range(2))
def test_a_fault_lasts_until_the_test_ends(context, adverb, attempt):
    PD(context)
    adverb.fault("ibv_alloc_pd=ENOMEM@1+")
    with pytest.raises(PyverbsRDMAError):
        PD(context)


@pytest.mark.parametrize("attempt", range(2))
def test_mistake(context, attempt):
    CQ(context, 1 << 30)


def test_untouched():
    assert "LD_PRELOAD" not in os.environ
