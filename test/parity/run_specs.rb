# frozen_string_literal: true

# Usage: ruby run_specs.rb FILE..., in a CRuby tree. Suite starts it.
require_relative "side"
ENV["MSPEC_RUNNER"] = "1"
$LOAD_PATH.unshift(File.expand_path("spec/mspec/lib"))
require "mspec"
require "mspec/utils/script"

module Examples
  @seen = Hash.new(0)
  @waiting = []

  class << self
    attr_reader :waiting

    # Descriptions repeat, even within a file.
    def name_for(example)
      name = Side.text("#{MSpec.file[%r{[^/]+/[^/]+\z}]}: #{example.description}")
      (@seen[name] += 1) == 1 ? name : "#{name} (#{@seen[name]})"
    end

    def before(_) = Side.witness

    def exception(state)
      return Side.record(:fail, state.exception) if Side.testing?

      Side.test(Side.text("#{MSpec.file}: #{state.description}")) { Side.record(:fail, state.exception) }
    end
  end
end

ContextState.prepend(Module.new do
  def filter_examples
    names = @examples.to_h { [_1, Examples.name_for(_1)] }.select { |_, name| Side.wanted?(name) }
    @examples = names.keys
    Examples.waiting.replace(names.values)
    super
  end
end)

# mspec calls this once for each example, around its `before` and `after` blocks.
def MSpec.repeat
  Side.test(Examples.waiting.shift) do
    skipped = skips.size
    yield
    Side.record(:skip, skips.last.first) if skips.size > skipped
  end
end

# A whole file runs in one strand, since specs note Thread.current while they load.
MSpec.singleton_class.prepend(Module.new do
  def each_file = super { |file| Side.strand { yield file } }
end)

%i[before exception].each { MSpec.register(_1, Examples) }
MSpec.register_files(ARGV.map { File.expand_path(_1) })
ARGV.clear
$VERBOSE = false
MSpec.process
Side.finish
