"""pdray as verl's rollout engine. verl finds `plugin` through its entry point, so a program imports none of this."""
