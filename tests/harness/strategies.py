from hypothesis import strategies as st

_texts = st.text(max_size=8) | st.text('"\\[]{},', max_size=8)
_scalars = st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | _texts
json_values = st.recursive(
    _scalars,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(_texts, inner, max_size=4),
    max_leaves=10,
)


@st.composite
def cut_up(draw, content):
    """`content` in pieces, as a socket might deliver it."""
    cuts = sorted(draw(st.lists(st.integers(0, len(content)), max_size=8)))
    return [content[a:b] for a, b in zip([0, *cuts], [*cuts, len(content)], strict=True)]
