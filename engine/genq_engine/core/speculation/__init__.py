"""Drafting, and the verification of drafts.

A draft is a guess at a job's next tokens, from its own text or from a small model. It lets one forward pass compute the
logits of several positions. The job's own sampler still draws every token, and a draft is followed only while it
matches what was drawn. So speculation changes no output.
"""
