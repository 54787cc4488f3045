# frozen_string_literal: true

require_relative "helper"

class TestBuiltinSchedulerStress < BuiltinSchedulerTest
  def test_random_mix
    output, _, status = EnvUtil.invoke_ruby(["#{__dir__}/stress.rb", "100000"], "", true, :merge_to_stdout, timeout: 300)
    assert_match(/^ok\n\z/, output)
    assert_predicate status, :success?, output
  end
end
