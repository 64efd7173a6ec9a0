"""Which values of a trace are differentiated, and by which, and whether a native backward can do that."""

from __future__ import annotations

from contextvars import Context

from anyshape.call.library import Frontend, reader_of
from anyshape.capture.outcomes import Captured, is_refusal
from anyshape.graph.flow import refusal
from anyshape.training.joint_graph import JointGraph


class Ends:
    """Its mappings have only the library's own tensors: an argument's position in the call, or a weight itself."""

    def __init__(self, captured: Captured, frontend: Frontend) -> None:
        signature, graph, flow = captured.signature, captured.signature.graph, captured.flow
        self.frontend, self._sizes = frontend, captured.sizes
        self.positions = [at for at in signature.needing_grad if signature.outputs[at].frontend is frontend]
        written = {mutation.target[:2] for mutation in signature.of_kind("copy")}
        inputs = zip(graph.inputs, signature.input_order, strict=False)
        mine = {at for at, placement in enumerate(signature.inputs) if placement.frontend.autograd is frontend.autograd}
        self.arguments = {value: at for value, at in inputs if at in mine and ("input", at) not in written}
        pairs = zip(graph.weights, captured.weights, strict=True)
        weights = {value: x for value, (_, x) in pairs if reader_of(x).autograd is frontend.autograd}
        changed = {graph.weights[at] for kind, at in written if kind == "weight"}
        self.weights = {value: x for value, x in weights.items() if value not in changed}

        turned = signature.orders.stored if signature.orders else {}
        outputs = [x.node.source if at in turned and x.node else x for at, x in enumerate(graph.outputs)]
        points = [*(outputs[at] for at in self.positions), *(value for value, _ in captured.views)]
        results = len(graph.outputs) - len(signature.of_kind("copy"))
        # The caller gets these points, and not those that are copied into its tensors.
        self.visible = [at for at in range(len(points)) if at >= len(self.positions) or self.positions[at] < results]

        leaves = {value: at for value, at in captured.leaves.items() if at in mine}
        overwritten = (group for group in signature.layout.groups if any(("input", at) in written for at in group))
        if any(set(group) & set(leaves.values()) for group in overwritten):
            cause = "backward is not supported where compiled code writes to memory of an argument that requires grad"
            flow.refusal = refusal(cause, "pass a clone() of it")
        # Autograd would walk the history of the others too, which an earlier backward may have freed.
        reached = flow.reached_from(points[: len(self.positions)])
        self.leaves = {value: at for value, at in leaves.items() if value in reached or flow.refusal}
        self.trained = {
            value: x for value, x in weights.items() if x.requires_grad and (value in reached or flow.refusal)
        }
        self.joint = JointGraph(graph, flow, [*self.leaves, *self.trained], points)
        steps = (own for value in reached if (own := flow.derivatives.get(value)))
        self._may_refuse = bool(flow.refusal) or any(own.code or own.is_refusal for own in steps)
        self._may_refuse |= any(value.node.change_of_depth for value in reached if value.node)

    @staticmethod
    def of(captured: Captured) -> Ends | None:
        """Returns None if no output needs a backward that its library could join."""
        libraries = (captured.signature.outputs[at].frontend for at in captured.signature.needing_grad)
        return next((Ends(captured, frontend) for frontend in libraries if frontend.autograd), None)

    def refusal(self) -> Exception | None:
        """Says why the library itself must run the call. An error that its backward would raise too is no reason."""
        try:
            if self._may_refuse:
                Context().run(self.joint.rehearse, self.frontend, len(self.positions), self._sizes)
        except Exception as error:
            return error if is_refusal(error) else None
        return None
