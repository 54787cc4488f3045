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

# It takes arrays of pairs for hashes.
Style/HashEachMethods:
  Enabled: false
Style/MultilineBlockChain:
  Enabled: false
Layout/LeadingCommentSpace:
  AllowRBSInlineAnnotation: true
# ruby/spec asserts with `should ==`.
Lint/Void:
  Exclude: ["spec/**/*"]
# These must not stall either.
Lint/DeprecatedClassMethods:
  Exclude: ["test/fiber/builtin/slow_resolver.rb"]
