"""The order of the passes, from a traced graph to a plan."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace
from functools import partial

from tracejit.ir.graph import Node
from tracejit.ir.observers import after_pass
from tracejit.ir.plan import Boundary, Plan
from tracejit.ir.target import CudaTarget, Target
from tracejit.passes.graph.complex_parts import separate_parts
from tracejit.passes.graph.decompose import decompose, decompose_in_loops, expand_prefixes
from tracejit.passes.graph.formulas import gather_formulas
from tracejit.passes.graph.hoisting import with_early_steps
from tracejit.passes.graph.joined_iterations import join_iterations
from tracejit.passes.graph.recompute import recompute
from tracejit.passes.graph.simplify import simplify
from tracejit.passes.graph.simplify_regions import simplify_control
from tracejit.passes.kernels.chain_operands import copy_chain_operands
from tracejit.passes.kernels.chain_pairs import join_chain_pairs
from tracejit.passes.kernels.chains import chain_products, has_long_chains
from tracejit.passes.kernels.column_sums import join_column_sums
from tracejit.passes.kernels.flatten import flatten
from tracejit.passes.kernels.fuse import fuse
from tracejit.passes.kernels.layout import assign_layouts, pack_operands
from tracejit.passes.kernels.lower import lower
from tracejit.passes.kernels.masked_tiles import skip_masked_tiles
from tracejit.passes.kernels.memory import bind, plan_arena, separate_preamble, separate_setup
from tracejit.passes.kernels.split import split_reductions
from tracejit.passes.schedule.endings import with_early_endings
from tracejit.passes.schedule.segments import cut
from tracejit.passes.schedule.shared_plans import expand
from tracejit.passes.schedule.sites import Sites


def optimize(boundary: Boundary) -> Boundary:
    after_pass("trace", boundary)
    boundary = after_pass("separate_parts", separate_parts(boundary))
    boundary = after_pass("simplify", replace(boundary, graph=simplify(boundary.graph)))
    boundary = after_pass("decompose_in_loops", replace(boundary, graph=decompose_in_loops(boundary.graph)))
    if boundary.symbols:
        boundary = after_pass("with_early_steps", replace(boundary, graph=with_early_steps(boundary.graph)))
    return after_pass("simplify_control", replace(boundary, graph=simplify_control(boundary.graph)))


def make_plan(boundary: Boundary, target: Target, precision: str = "default") -> Plan:
    """Turn a graph into the launches that compute it. `boundary` must have been through `optimize`."""
    if (expanded := expand_prefixes(boundary.graph)) is not boundary.graph:
        boundary = after_pass("expand_prefixes", replace(boundary, graph=expanded))
    if isinstance(target, CudaTarget):
        boundary = after_pass("decompose", replace(boundary, graph=decompose(boundary.graph)))
    boundary = after_pass("join_iterations", replace(boundary, graph=join_iterations(boundary.graph)))
    planner = partial(_plan_segment, target, precision)
    is_network = has_long_chains(boundary.graph, target)
    boundary = after_pass("recompute", replace(boundary, graph=recompute(boundary.graph)))
    boundary, sites = _with_sites(boundary, is_network)
    if sites.looping and (early := with_early_endings(boundary)):
        boundary, sites = _with_sites(after_pass("with_early_endings", early[0]), is_network, early[1])
    if not sites.looping and not any(node.op.is_library or node.op.regions for node in boundary.graph.nodes):
        plan = planner(boundary)
    else:
        plan_body = partial(make_plan, target=target, precision=precision)
        plan = expand(cut(boundary, sites, plan_body, target), planner)
    offsets, arena_bytes = plan_arena(plan.setup + plan.launches)
    return after_pass(
        "plan_arena", replace(plan, offsets=offsets, arena_bytes=arena_bytes, symbols=(*boundary.symbols,))
    )


def _with_sites(boundary: Boundary, is_network: bool, apart: Container[Node] = ()) -> tuple[Boundary, Sites]:
    graph, nodes = gather_formulas(boundary.graph)
    return after_pass("gather_formulas", replace(boundary, graph=graph)), Sites(nodes, is_network, apart)


def _plan_segment(target: Target, precision: str, boundary: Boundary) -> Plan:
    inputs, outputs, kernels, recalled = lower(after_pass("segment", boundary), target, precision)
    after_pass("lower", kernels)
    kernels = after_pass("chain_products", chain_products(kernels, target, precision))
    assign_layouts(kernels)
    after_pass("assign_layouts", kernels)
    if isinstance(target, CudaTarget):
        kernels = after_pass("copy_chain_operands", copy_chain_operands(kernels))
    kernels = after_pass("skip_masked_tiles", skip_masked_tiles(kernels, target))
    constants, kernels = separate_setup(kernels)
    preamble, kernels = separate_preamble(kernels)
    kernels, refusals = fuse(kernels, target.parallelism, recalled)
    after_pass("fuse", preamble + kernels)
    preamble = pack_operands(preamble, target)
    kernels = after_pass("pack_operands", preamble + pack_operands(kernels, target))
    packing, kernels = separate_setup(kernels)
    unsplit = len(set(map(id, preamble)) - set(map(id, packing)))
    constants = after_pass("pack_operands", pack_operands(constants, target))
    setup = tuple(map(bind, after_pass("flatten", flatten(constants + packing))))
    kernels = after_pass("flatten", flatten(kernels))
    preamble, kernels = kernels[:unsplit], join_column_sums(kernels[unsplit:], target.parallelism)
    after_pass("join_column_sums", preamble + kernels)
    kernels = after_pass("join_chain_pairs", join_chain_pairs(kernels, target))
    kernels = after_pass("split_reductions", preamble + split_reductions(kernels, target.parallelism))
    launches = tuple(map(bind, kernels))
    return Plan(tuple(inputs), tuple(outputs), setup, launches, tuple(refusals))
