"""Replacements for the classes of the ServiceGrid Tools SDK (`agents_tools`), implemented on `Executor`.

agent_tools    `AgentTools` and `OpenAIToolCaller`, which can let a model select a tool
executors      `ToolsExecutionManager`, `LocalToolExecutor` and `BinaryToolExecutor`
stores         in-memory stores of an organization's tools and actions
"""
