"""What every command is made of: options, inputs, rules, the gate with its policy, and the report."""
