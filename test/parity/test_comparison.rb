# frozen_string_literal: true

require "minitest/autorun"
require "stringio"
require_relative "comparison"

# The check must be able to fail.
class TestComparison < Minitest::Test
  def test_tests_are_judged_by_name
    comparison, passed, output = compare("sample.rb", "Sample#test_f_listed" => "fail", "Sample#test_g_listed_as_something_else" => "skip",
                                                      "Sample#test_a_hangs" => "hang")
    refute passed
    { different: %w[b_crashes_once c_exits d_fails g_listed_as_something_else], flaky: %w[e_fails_once],
      accepted: %w[a_hangs f_listed], broken: %w[h_broken], pass: %w[i_loopback_only] }.each do |verdict, names|
      assert_equal names.map { "Sample#test_#{_1}" }, comparison.names(verdict), output
    end
  end

  def test_specs_are_judged_by_name
    comparison, passed, output = compare("sample_spec.rb")
    refute passed
    assert_equal ["crashes", "has a twin (2)"].map { "fixtures/sample_spec.rb: Sample #{_1}" }, comparison.names(:different), output
    assert_equal ["fixtures/sample_spec.rb: Sample has a twin"], comparison.names(:pass), output
  end

  def test_a_body_outside_the_scheduler_fails_the_check
    _, passed, output = compare("misplaced.rb")
    refute passed
    assert_includes output, "Misplaced#test_passes did not run in a fiber"
  end

  private

  def compare(fixture, accepted = {})
    Dir.mktmpdir do |directory|
      FileUtils.cp_r("#{__dir__}/fixtures", directory)
      suite = Suite.new("#{directory}/fixtures/#{fixture}", tree: "#{__dir__}/../../build/src", logs: directory, limit: 60)
      comparison = Comparison.new([suite], accepted, out: output = StringIO.new)
      [comparison, comparison.run, output.string]
    end
  end
end
