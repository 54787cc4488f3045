# frozen_string_literal: true

require "rbconfig"

# Loaded while gems install. CRuby leaves this linker flag unquoted, so no extension builds if its own path has a space.
[RbConfig::CONFIG, RbConfig::MAKEFILE_CONFIG].product(%w[LIBRUBYARG LIBRUBYARG_STATIC LIBRUBYARG_SHARED]) do |config, key|
  config[key] = config[key].sub(/(?<=-Wl,-rpath,)(\$\(libdir\)|#{Regexp.escape(RbConfig::CONFIG["libdir"])})/, '"\1"')
end
