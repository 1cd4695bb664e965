import json
import os
import types

T = types.SimpleNamespace(
    faint=1.0,
    head=0.15,
    end=0.5,
    normed=0.17,
    quiet=1.0,
    gain_end=0.5,
    tie=16,
    pos=0.3,
    vpos=1.0,
    mindepth=3,
    taps=1,
    value=0.5,
    own=1.0,
    emb=1.0,
    postemb=0,
    mirror=1,
    qk=1.0,
    level=1.0,
    mod=0.01,
    gated=1.0,
    postup=0.5,
    bnmirror=1,
)
vars(T).update(json.loads(os.environ.get("TUNE", "{}")))
