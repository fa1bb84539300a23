"""The step loop, the jobs in it, the scheduler and the KV blocks. Nothing here touches a tensor."""
