#include "dc.h"

struct ibv_qp *try_dc_qp(const struct end *e, enum mlx5dv_dc_type type) {
    const struct options *o = &e->options;
    struct ibv_qp_init_attr_ex init = {.qp_type = IBV_QPT_DRIVER,
                                       .send_cq = e->send_cq,
                                       .recv_cq = e->recv_cq,
                                       .comp_mask = IBV_QP_INIT_ATTR_PD,
                                       .pd = e->pd};
    struct mlx5dv_qp_init_attr own = {.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC,
                                      .dc_init_attr.dc_type = type};
    if (type == MLX5DV_DCTYPE_DCT) {
        init.srq = o->srq;
        own.dc_init_attr.dct_access_key = DC_KEY;
    } else {
        init.cap = (struct ibv_qp_cap){o->depth, 0, o->sges, 0, o->inline_size};
        init.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
        init.send_ops_flags = o->builder;
    }
    return mlx5dv_create_qp(e->context, &init, &own);
}

int try_dc_step(const struct end *e, struct ibv_qp *qp, enum mlx5dv_dc_type type, int extra) {
    struct ibv_qp_attr attr = attributes(e, qp->state + 1);
    bool is_dct = type == MLX5DV_DCTYPE_DCT;
    int mask = IBV_QP_STATE | extra;
    if (attr.qp_state == IBV_QPS_INIT)
        mask |= IBV_QP_PKEY_INDEX | IBV_QP_PORT | (is_dct ? IBV_QP_ACCESS_FLAGS : 0);
    else if (attr.qp_state == IBV_QPS_RTR)
        mask |= IBV_QP_PATH_MTU | IBV_QP_AV | (is_dct ? IBV_QP_MIN_RNR_TIMER : 0);
    else
        mask = required_mask(IBV_QPT_RC, qp->state, attr.qp_state) | extra;
    return ibv_modify_qp(qp, &attr, mask);
}

struct ibv_qp *ready_dct(const struct end *e) {
    struct ibv_qp *dct = require_made(try_dc_qp(e, MLX5DV_DCTYPE_DCT), "a DCT");
    while (dct->state < IBV_QPS_RTR)
        require_equal(try_dc_step(e, dct, MLX5DV_DCTYPE_DCT, 0), 0, "ibv_modify_qp");
    return dct;
}

struct ibv_qp *ready_dci(const struct end *e, struct ibv_qp *dci) {
    while (dci->state < IBV_QPS_RTS)
        require_equal(try_dc_step(e, dci, MLX5DV_DCTYPE_DCI, 0), 0, "ibv_modify_qp");
    return dci;
}
