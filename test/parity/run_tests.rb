# frozen_string_literal: true

# Usage: ruby run_tests.rb FILE..., in a CRuby tree. Suite starts it.
require_relative "side"
require "./tool/test/init"

Test::Unit::TestCase.singleton_class.prepend(Module.new do
  def test_methods = super.select { Side.wanted?("#{self}##{_1}") }
end)

Test::Unit::TestCase.prepend(Module.new do
  def run(runner) = Side.strand { Side.test("#{self.class}##{__name__}") { super(runner) } }

  def run_test(name)
    Side.witness
    super
  end
end)

Test::Unit::Runner.prepend(Module.new do
  def puke(suite, name, error)
    Side.record(error.is_a?(Test::Unit::PendedError) ? :skip : :fail, error)
    super
  end
end)

# test_aspawn_too_long_path starts a pipeline that only RLIMIT_NPROC bounds. Root is exempt
# from that, even in a user namespace, so it would use up the machine's process ids.
ARGV.unshift("--test-order=sorted", "--excludes-dir=test/.excludes", "--name=!/memory_leak|aspawn_too_long_path/", "--verbose", "--")
Test::Unit::AutoRunner.run(true, "test")
Side.finish
