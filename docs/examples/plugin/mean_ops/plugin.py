from opregistry import OpSpec, hookimpl


@hookimpl
def opregistry_ops() -> list[OpSpec]:
    return [
        OpSpec(
            name="running_mean",
            summary="The mean of each token's value and all before it",
            target="mean_ops.running_mean:running_mean",
            reference="mean_ops.running_mean:reference",
            example="mean_ops.running_mean:example",
        )
    ]
