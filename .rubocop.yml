AllCops:
  TargetRubyVersion: 3.4
  NewCops: disable
  SuggestExtensions: false
  Exclude: ["build/**/*"]

# CRuby's own tests and libraries use double quotes and long lines.
Style/StringLiterals:
  EnforcedStyle: double_quotes
Style/StringLiteralsInInterpolation:
  EnforcedStyle: double_quotes
Layout/LineLength:
  Max: 160

Metrics:
  Enabled: false
Style/Documentation:
  Enabled: false
Naming/RescuedExceptionsVariableName:
  PreferredName: error
