"""What is known of a checkpoint that has no configuration: only what its tensors and `--backbone` show."""

from udg_bench.nn.architectures import is_sized, untagged
from udg_bench.nn.encoder import Encoder
from udg_bench.weights.metadata import Description, from_tag
from udg_bench.weights.parts import Part

_VIT_SMALL_WIDTH = 384  # the only ViT that is in use with two numbers of heads


def describe_bare(name: str, named: bool, part: Part, template: Encoder) -> Description:
    """`part` fits the backbone `name`, whose layers `template` has. `named` says that the user chose it."""
    if named and name != untagged(name):
        described = from_tag(name)
    else:
        described = Description(name, unknown={"normalization", "image_size"})
    if not template.is_vit:
        return described

    is_dinov2 = "blocks.0.ls1.gamma" in part.tensors
    if template.width == _VIT_SMALL_WIDTH and not is_dinov2 and not (named and is_sized(name)):
        described.unknown.add("heads")
        described.likely_heads = (6, 12)
    elif named:
        described.sources["heads"] = f"from the backbone's name, {name}"
    else:
        described.unknown.add("heads")
        described.likely_heads = (template.heads,)
    has_two_poolings = template.backbone.cls_token is not None and template.spec.pooling in ("mean", "token")
    if has_two_poolings and "distilled" not in name:
        described.unknown.add("pooling")
    if part.from_transformers and not is_dinov2:
        described.unknown.add("norm_eps")
    return described
